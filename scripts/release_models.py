"""python scripts/release_models.py [MODULE...]

Lists the built-in models' code as released, so that a change to it trains nothing again. Run it
once the recorded losses in tests/unit/train/test_training.py hold. If the change is meant to alter results,
name the modules whose behaviour has changed: every model that uses them gets new ids.
"""

import json
import sys
from pathlib import Path

from harness.fingerprint.code.released import MANIFEST_FILE, load_release_manifest
from harness.fingerprint.code.sources import ModuleSource

PACKAGE = "harness_models"
MODELS_DIRECTORY = Path(__file__).absolute().parents[1] / "models"


def collect_definitions() -> dict[str, list[str]]:
    """Return the digests of the definitions in each module of the built-in models."""
    digests = {}
    for path in sorted(MODELS_DIRECTORY.rglob("*.py")):
        parts = path.relative_to(MODELS_DIRECTORY).with_suffix("").parts
        name = ".".join([PACKAGE, *parts]).removesuffix(".__init__")
        if not name.startswith(f"{PACKAGE}.speed"):  # no trial runs this package
            digests[name] = sorted(ModuleSource.read(name, path).outline.digests)
    return digests


if __name__ == "__main__":
    manifest = load_release_manifest(PACKAGE).model_dump() | {"definitions": collect_definitions()}
    for module in sys.argv[1:]:
        if module not in manifest["definitions"]:
            sys.exit(f"There is no module {module}. Write it as {PACKAGE}.cdgcn.fine.")
        manifest["revisions"][module] = manifest["revisions"].get(module, 0) + 1
    sections = (
        f' "{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for section, entries in manifest.items()
    )
    (MODELS_DIRECTORY / MANIFEST_FILE).write_text("{\n" + ",\n".join(sections) + "\n}\n")
