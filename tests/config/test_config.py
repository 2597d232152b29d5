import numpy as np
import pytest

from fwdfwd import SettingsError, recipes
from fwdfwd.cli.parsing import parse_settings
from fwdfwd.config.validation import check_recipe, get_active_values, resolve_settings


def resolve_recipe(recipe="fast", **overrides):
    return resolve_settings(recipes.load_recipe(recipe)["images"], overrides)


@pytest.mark.parametrize("recipe", recipes.NAMES)
@pytest.mark.parametrize("kind", recipes.SECTIONS)
@pytest.mark.parametrize("widths", [[8], [8] * 7])
def test_widths_alone_can_change_in_every_recipe(recipe, kind, widths):
    settings = resolve_settings(recipes.load_recipe(recipe)[kind], {"widths": widths})
    assert settings.widths == widths
    values = get_active_values(settings)
    assert get_active_values(resolve_settings(values)) == values


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        (
            "fast",
            {"epochz": 1, "lr": 1},
            r"(?s)Did you mean 'epochs'.*Did you mean 'learning_rate'",
        ),
        ("fast", {"epochs": 0}, "epochs = 0: should be greater than or equal to 1"),
        ("fast", {"epochs": True}, "epochs = True"),
        ("fast", {"noise": float("nan")}, "noise = nan"),
        ("fast", {"widths": []}, "widths"),
        ("fast", {"activation": "swish"}, "one of relu"),
        ("fast", {"method": "ff"}, "one of every-layer"),
        ("fast", {"threshold": 1}, "threshold has no effect with the every-layer method"),
        ("fast", {"voters": [9]}, "numbers from 1 to"),
        ("fast", {"validation": 1.0}, "less than 1"),
        ("fast", {"learning_rate_schedule": {"end": 1}}, "no field 'end'"),
        ("pairwise", {"threshold": 1}, "pairwise loss has no threshold"),
        ("paper", {"threshold": [1, 2]}, "2 values for 4 layers"),
        ("paper", {"threshold_schedule": {"stairs": 1}}, "one stair"),
        ("paper", {"threshold_schedule": {"stairs": 3}}, "no effect until"),
        ("paper", {"threshold_schedule": "cosine"}, "a schedule such as"),
        ("nope", {}, "neither a file nor one of: fast"),
    ],
)
def test_invalid_settings_are_named(recipe, overrides, message):
    with pytest.raises(SettingsError, match=message):
        resolve_recipe(recipe, **overrides)


def test_an_override_drops_the_recipe_settings_that_it_makes_inactive():
    assert "threshold" not in get_active_values(resolve_recipe("paper", loss="pairwise"))
    assert "sharpness" not in get_active_values(resolve_recipe("fast", method="backprop"))
    assert resolve_recipe("fast").min_steps > 0
    assert resolve_recipe("fast", epochs=1).min_steps == 0


def test_numpy_values_are_converted_and_a_partial_schedule_is_merged():
    settings = resolve_recipe(widths=(np.int64(4), 5), learning_rate_schedule={"shape": "cosine"})
    assert settings.widths == [4, 5]
    assert settings.learning_rate_schedule.shape == "cosine"
    assert settings.learning_rate_schedule.to == 0


def test_recipe_files_can_have_sections_a_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_bytes(b"\xef\xbb\xbfepochs = 3\r\n[tables]\r\nepochs = 4\r\n")
    recipe = recipes.load_recipe(path)
    assert recipe["images regression"] == {"epochs": 3, "target_bins": 16, "smoothing": 0}
    assert {kind: values for kind, values in recipe.items() if "regression" not in kind} == {
        "images": {"epochs": 3},
        "tables": {"epochs": 4, "scaling": "robust"},
        "text": {"epochs": 3, "scaling": "standardise", "vectors": "learned"},
        "sparse": {"epochs": 3, "scaling": "standardise", "vectors": "columns"},
    }
    for content, message in [
        (b"epochs = ", "not valid TOML"),
        (b"", "no settings"),
        ("a = 1".encode("utf-16"), "not UTF-8"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SettingsError, match=message):
            recipes.load_recipe(path)


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["widths=[8,9]"], {"widths": [8, 9]}),
        (["widths=8,9", "k=[.5,-.5]"], {"widths": [8, 9], "k": [0.5, -0.5]}),
        (["batch-size = 5", "noise=.5", "a=1e-3"], {"batch_size": 5, "noise": 0.5, "a": 0.001}),
        (["activation=leaky-relu", "v=a=b.npz"], {"activation": "leaky-relu", "v": "a=b.npz"}),
        (["s={to=2, shape=cosine}"], {"s": {"to": 2, "shape": "cosine"}}),
        (["s.to=2", "s.shape=cosine"], {"s": {"to": 2, "shape": "cosine"}}),
    ],
)
def test_command_line_assignments_are_parsed(assignments, expected):
    assert parse_settings(assignments) == expected


@pytest.mark.parametrize("recipe", recipes.NAMES)
def test_a_line_added_to_a_copied_recipe_applies_to_all_data(recipe, tmp_path):
    (tmp_path / "recipe.toml").write_text(recipes.read_recipe_text(recipe) + "seed = 7\n")
    assert {
        resolve_settings(values).seed for values in recipes.load_recipe("recipe.toml").values()
    } == {7}
    check_recipe(recipes.load_recipe("recipe.toml"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("text.noise = 1", "noise has no effect: vectors is 'learned'"),
        ("images.ngrams = 3", "ngrams has no effect: the data is not text"),
        ("window = 3", "window has no effect"),
        ("text.ngram = 3", "Did you mean 'ngrams'"),
    ],
)
def test_a_recipe_setting_must_have_an_effect_on_some_kind_of_data(line, message, tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text("gamma = 0.5\nsubwords = 4\n")
    check_recipe(recipes.load_recipe(path))
    path.write_text(line)
    with pytest.raises(SettingsError, match=message):
        check_recipe(recipes.load_recipe(path))


def test_a_number_is_converted_to_a_list():
    assert (resolve_recipe(widths=64).widths, resolve_recipe(voters=2).voters) == ([64], [2])
