import json
import resource
import subprocess
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from harness.errors import InvalidInputError
from support import suites
from support.processes import HARNESS

SUITE_HEADER = "model: deaan\ndatasets: [cuhk-pedes]\n"


@pytest.fixture
def planned(cli):
    def run_plan(text, *arguments, status=0):
        Path("s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        outcome = cli("plan", "s.yaml", "--json", *arguments, status=status)
        return outcome.json if status == 0 else outcome.err

    return run_plan


def get_config_values(trials, key):
    return [trial["config"][key] for trial in trials]


def test_equivalent_float_literals_parse_to_same_value(cli, planned):
    trials = planned(SUITE_HEADER + "vary: {train.lr: [1e-5, 1.0e-5, 5e-06]}")
    assert get_config_values(trials, "train.lr") == [1e-5, 5e-6]
    assert "train.lr lists 1e-05 twice" in cli("plan", "s.yaml").err
    assert planned(SUITE_HEADER, "--set", "train.lr=5e-06")[0]["trial"] == trials[1]["trial"]


def test_variant_names_are_preserved_verbatim(planned):
    names = ["on", "off", "no", "0.1", "0.10", "null", "Mixed Case"]
    text = (
        SUITE_HEADER
        + "baseline: 0.10\nvariants:\n"
        + "".join(f"  {name}: {{}}\n" for name in names)
    )
    assert [trial["variant"] for trial in planned(text)] == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seeds: [0]\nseeds: [1]", ["line 4", "seeds is given twice", "line 3"]),
        ("settings:\n  train.lr: 1\n  train: {lr: 2}", ["line 5", "train.lr is given twice"]),
        ("settings:\n  model.kapa: 0.1", ["s.yaml, line 4", "Did you mean model.kappa?"]),
        ("settings:\n  model.kappa: 4", ["s.yaml, line 4", "above 0 and at most 1"]),
        ("vary:\n  model.kappa: [0.5, 4]", ["s.yaml, line 4", "above 0 and at most 1"]),
        ("settings: {train.epochs: true}", ["line 3", "should be a number"]),
        ("settings: {train.lr: .nan}", ["line 3", "finite"]),
        ("settings: {train.lr: [1, 2]}", ["line 3", "`vary:`"]),
        ("seed: 1", ["line 3", "Did you mean seeds?"]),
        ("train.lr: 1", ["line 3", "belongs under `settings:`"]),
        ("variants:\n  a: {model: dean}", ["line 4", "Did you mean deaan?"]),
        (
            "variants:\n  a: {model.alpha: 1}\n  b: {model: cdgcn, datasets: toy-regions}",
            ["line 4", "model.alpha"],
        ),
        ("variants: {a: {}}\nbaseline: b", ["line 4", "no variant b"]),
        ("variants: {a: {model: cdgcn}}", ["cdgcn reads regions, but cuhk-pedes has pixels"]),
        ("settings: {model.encoder_layers: 2}", ["line 3", "needs model.pretrained: false"]),
        ("settings: {model.clip: ViT-B-16}", ["line 3", "ViT-B-16-quickgelu"]),
        ("settings: {train.init_from: ./gone.safetensors}", ["line 3", "no file"]),
        ("resources: {workers: 4, gpus: 1}", ["line 3", "must equal workers (4)"]),
        ("name: ../x", ["line 3", "cannot be a path"]),
        ("settings:\n\ttrain.lr: 1", ["line 4", "not tabs"]),
        ("extends: gone.yaml", ["line 3", "no suite file"]),
        ("search: {space: {train.lr: {low: 2, high: 1}}, trials: 2}", ["line 3", "A below B"]),
    ],
)
def test_invalid_suite_error_names_location_and_cause(planned, text, expected):
    message = planned(SUITE_HEADER + text, status=2)
    assert all(part in message for part in expected), message
    assert message.count("Error:") == 1


def test_suite_tolerates_bom_crlf_and_case_but_requires_utf8(planned):
    expected = planned(SUITE_HEADER + "seeds: [3]\nvariants:\n  Détail: {train.optimizer: adamw}\n")
    text = "Model: DEAAN\r\ndatasets: CUHK_PEDES\r\n\r\nseeds: 3\r\nvariants:\r\n  Détail: {Train.Optimizer: AdamW}"
    assert planned(text.encode("utf-8-sig")) == expected
    assert "line 6: this is not UTF-8" in planned(text.encode("cp1252"), status=2)


_TEN_VALUES = "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]"
_KEYS = (
    "epochs lr weight_decay clip_norm decay_every instances warmup_epochs epsilon steps_per_epoch"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (
            "grid:\n" + "".join(f"  train.{key}: {_TEN_VALUES}\n" for key in _KEYS.split()),
            "limit of 20,000",
        ),
        ("extends: other.yaml", "cycle: s.yaml -> other.yaml -> s.yaml"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 15)),
            "limit of 100,000 values",
        ),
        ("seeds: &self [*self]", "limit of 20 levels"),
        ("seeds: " + "[" * 50_000, "limit of 20 levels"),
        ("# " + "x" * 200_000, "limit of 128 KiB"),
    ],
    ids=["grid", "cycle", "aliases", "recursion", "nesting", "size"],
)
def test_oversized_suites_are_rejected_within_memory_and_cpu_limits(text, limit):
    Path("s.yaml").write_text(SUITE_HEADER + text)
    Path("other.yaml").write_text("extends: s.yaml")

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    result = subprocess.run(
        [*HARNESS, "plan", "s.yaml"], capture_output=True, text=True, preexec_fn=set_resource_limits
    )
    assert result.returncode == 2 and limit in result.stderr, result.stderr


def test_later_settings_layers_override_earlier_ones(planned):
    text = """
model: deaan
settings: {train: {epochs: 1, batch_size: 2, lr: 1, clip_norm: 1, weight_decay: 1}}
datasets: [{name: cuhk-pedes, settings: {train: {batch_size: 4, lr: 2, clip_norm: 2, weight_decay: 2}}}]
variants: {v: {train.lr: 3, train.clip_norm: 3, settings: {train.weight_decay: 3}}}
grid: {train.clip_norm: 4}
"""
    config = planned(text, "--set", "train.weight_decay=5")[0]["config"]
    keys = ("warmup_epochs", "epochs", "batch_size", "lr", "clip_norm", "weight_decay")
    assert [config[f"train.{key}"] for key in keys] == [5, 1, 4, 3, 4, 5]
    assert "is swept" in planned(text, "--set", "train.clip_norm=1", status=2)


def test_trials_are_product_of_variants_datasets_grid_vary_and_seeds(planned):
    text = """
model: deaan
datasets: [cuhk-pedes, rstpreid]
seeds: [0, 1]
grid: {train.lr: [1e-5, 2e-5]}
vary: {model.kappa: [0.1, 0.2], model.lambda: [0.5]}
variants: {a: {}, b: {model: irra, datasets: icfg-pedes}, c: {vary: {model.sigma: [1]}, grid: {}}}
"""
    counts = [sum(trial["variant"] == name for trial in planned(text)) for name in "abc"]
    assert counts == [2 * 2 * 3 * 2, 2 * 2, 2 * 2]


def test_extends_merges_settings_and_resources_and_resolves_paths_per_file():
    suites.write_suite(
        "base/b.yaml",
        name="base",
        model="deaan",
        datasets=[{"name": "cuhk-pedes", "root": "../my data"}],
        seeds=[1, 2],
        settings={"train": {"epochs": 3, "lr": 1}},
        resources={"workers": 2},
    )
    child = suites.write_suite(
        "a/b/child.yaml",
        extends="../../base/b.yaml",
        seeds=[5],
        settings={"train.lr": 2},
        resources={"cpus": 3},
    )
    plan = suites.plan_suite(child)
    suite, (trial,) = plan.expansion.suite, plan.trials
    assert (suite.name, suite.resources.workers, suite.resources.cpus) == ("child", 2, 3)
    assert (
        trial.record.seed,
        trial.record.config["train.epochs"],
        trial.record.config["train.lr"],
    ) == (5, 3, 2)
    assert trial.record.target.root == str(Path("my data").absolute())


def test_shared_model_setting_applies_only_to_models_that_define_it(planned):
    text = SUITE_HEADER + "settings: {model.kappa: 0.2}\nvariants: {a: {model: irra}, b: {}}"
    assert [trial["config"].get("model.kappa") for trial in planned(text)] == [None, 0.2]
    assert "unknown setting model.kappa" in planned(text.replace(", b: {}", ""), status=2)


def test_missing_data_is_plan_warning_and_run_error_with_same_message(cli):
    path = suites.SUITES / "papers/deaan-table4.yaml"
    output = cli("plan", path, "--data-root", "there").err
    assert str(Path("there/cuhk-pedes/reid_raw.json").absolute()) in output and "https://" in output
    assert cli("run", path, "--data-root", "there", status=2).err == f"Error: {output}"
    assert not Path("runs").exists()


def test_json_schema_accepts_bundled_suites_and_rejects_invalid_ones(cli):
    validator = jsonschema.Draft202012Validator(cli("schema").json)
    for path in suites.SUITES.rglob("*.yaml"):
        validator.validate(YAML(typ="safe").load(path))
    for invalid_suite in (
        {"seed": 1},
        {"settings": {"model.kappa": 4}},
        {"variants": {"a": {"train.rl": 1}}},
    ):
        assert not validator.is_valid(invalid_suite)


_words = st.sampled_from(
    "name extends plugins model datasets seeds settings variants baseline vary grid search resources test_on "
    "ensemble reports root label protocol space trials low high log workers gpus train lr deaan cdgcn cuhk-pedes "
    "f30k-precomp table five-fold train.lr train.epochs train.init_from model.kappa model.image_size model.clip "
    "model.clip_weights data.parser data.val_identities".split()
)
_scalars = (
    st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | _words | st.text(max_size=4)
)
_values = st.recursive(
    _scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words, inner, max_size=3),
    max_leaves=8,
)
_documents = st.dictionaries(_words, _values, max_size=2).map(
    lambda keys: json.dumps({"model": "deaan", "datasets": ["cuhk-pedes"]} | keys)
)
_malformed_documents = st.text("a1.:-,[]{}&*!<%?|>'\"# \n\t", max_size=25).map(
    lambda text: SUITE_HEADER + text
)
_settings = st.tuples(
    st.sampled_from(["settings", "vary", "grid"]), st.dictionaries(_words, _values, max_size=2)
).map(lambda pair: f"{SUITE_HEADER}{pair[0]}: {json.dumps(pair[1])}")


@pytest.mark.slow
@settings(max_examples=500, suppress_health_check=list(HealthCheck))
@given(_documents | _malformed_documents | _settings)
def test_arbitrary_input_gives_plan_or_invalid_input_error(text):
    Path("s.yaml").write_text(text, errors="replace")
    try:
        plan = suites.plan_suite("s.yaml")
    except InvalidInputError as error:
        assert len(str(error)) > 15
    else:
        assert plan.trials or plan.searches
