"""A new method in one file: direct feedback alignment (Nøkland 2016). Run it, or:

fwdfwd train --recipe backprop --plugin examples/direct_feedback.py --set method=DirectFeedback
"""

import torch

import fwdfwd
from fwdfwd.methods import Method, Settings, build_dense_layers


class DirectFeedbackSettings(Settings):
    feedback_density: float = 1.0  # The fraction of feedback weights that are not zero.


class DirectFeedback(Method):
    """Each layer gets the output's error through a fixed random matrix."""

    settings_class = DirectFeedbackSettings

    @classmethod
    def build_network(cls, settings, spec):
        layers = build_dense_layers(settings, spec.input_size)
        return fwdfwd.nn.BackpropNetwork(layers, spec.output_size)

    def __init__(self, network, settings, spec):
        super().__init__(network, settings, spec)
        self.optimizers.append(self.create_optimizer(network.readout))
        feedback = torch.randn(spec.output_size, sum(settings.widths))
        mask = torch.rand_like(feedback) < settings.feedback_density
        self.register_buffer("feedback", feedback * mask)

    def train_step(self, batch, state):
        with torch.enable_grad():
            activations = self.network.activities(batch.inputs)  # No gradient crosses layers.
            logits = self.network.apply_readout(activations[-1].detach())
            loss = self.task.compute_loss(logits, batch.labels, self.settings.smoothing)
        (error,) = torch.autograd.grad(loss, logits)
        signals = (error @ self.feedback).split(self.settings.widths, dim=1)
        for optimizer, outputs, signal in zip(
            self.optimizers, [*activations, logits], [*signals, error], strict=True
        ):
            gradients = torch.autograd.grad(outputs, optimizer.targets, signal.to(outputs.dtype))
            optimizer.apply_gradients(gradients, state.factors["learning_rate"])
        return loss.detach()[None]


if __name__ == "__main__":
    run = fwdfwd.train("digits", recipe="backprop", method=DirectFeedback, widths=[128, 128])
    print(f"Test error: {run.summary.test_error:.2f}%")
