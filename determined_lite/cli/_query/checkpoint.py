"""What `det-lite show` prints for a checkpoint."""

from determined_lite._internal.checkpoint.catalog import Catalog, Located
from determined_lite._internal.checkpoint.names import url
from determined_lite.cli import _text


def show_checkpoint(checkpoint: Located, *, as_json: bool) -> None:
    store, manifest = checkpoint
    commit = Catalog(store).log(manifest.run).state.checkpoints.get(manifest.uuid) if manifest.run else None
    address, size = url(store, manifest.uuid), sum(entry.size for entry in manifest.files)
    step, scores, pins = (commit.step, commit.validation, commit.pins) if commit else (None, {}, ())
    if as_json:
        facts = {"uuid": manifest.uuid, "url": address, "run": manifest.run, "steps_completed": step}
        _text.write_json({**facts, "size": size, "validation": scores, "pins": pins})
        return
    pairs = [
        ("Checkpoint", manifest.uuid),
        ("URL", address),
        ("Run", manifest.run),
        ("Step", step),
        ("Size", _text.size(size)),
        ("Scores", " ".join(f"{name}={_text.shown(value)}" for name, value in scores.items())),
        ("Pins", "; ".join(pins)),
    ]
    _text.write(_text.table((), [pair for pair in pairs if pair[1] not in (None, "")]))
