"""A goodness of your own. Run this file, or name it to the command:

fwdfwd train --plugin examples/goodness.py --set goodness=mean_activity
"""

import fwdfwd


def mean_activity(h):
    return h.abs().mean(-1)


if __name__ == "__main__":
    run = fwdfwd.train("digits", goodness=mean_activity, widths=[128, 128])
    loaded = fwdfwd.load(run.path, parts=[mean_activity])
    print(f"Test error: {loaded.evaluate('digits').error:.2f}%")
