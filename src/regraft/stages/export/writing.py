"""Writes a model's GGUF files, each with its Modelfile: beside a graft, or as the one file that the user names."""

import logging
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from regraft.checkpoints.layouts.places import variants_of
from regraft.checkpoints.layouts.registry import open_model
from regraft.checkpoints.weights.blocks import record_of_file
from regraft.core.errors import UsageError, explaining_os_errors
from regraft.core.storage import hidden_sibling, owning, staged, sync, unused_sibling, write_synced
from regraft.graft.destination import refuse_unless_room
from regraft.graft.manifest import MANIFEST
from regraft.graft.verify import verify_unedited
from regraft.run.scores import content_key
from regraft.run.variants import (
    VARIANTS_MANIFEST,
    VariantsManifest,
    manifest_beside,
    read_variants,
    read_variants_manifest,
)
from regraft.stages.export.modelfile import modelfile_settings
from regraft.stages.export.programs import Converter
from regraft.stages.export.settings import UNQUANTISED, ExportSettings

log = logging.getLogger(__name__)


def export_beside(graft: Path, title: str, settings: ExportSettings) -> None:
    """Writes the folder of a graft's GGUF files. An earlier folder with files of the user's is renamed aside."""
    folder = variants_of(graft)
    with explaining_os_errors(folder), owning(folder), staged(folder) as new:
        manifest = _fill(new, graft, title, {kind: f"{kind}.gguf" for kind in settings.quantize}, settings)
        write_synced(new / VARIANTS_MANIFEST, manifest.to_bytes())
        earlier = read_variants(graft)
        if folder.exists() and {*os.listdir(folder)} - {*(earlier.files if earlier else ())}:
            aside = folder.rename(unused_sibling(folder, "old"))
            log.warning("%s holds files that are not as regraft wrote them, so it is kept as %s", folder, aside.name)


def export_file(model: Path, title: str, out: Path, settings: ExportSettings) -> VariantsManifest:
    """Writes one GGUF file with its Modelfile and its manifest, for `regraft export`."""
    (kind,), listing = settings.quantize, manifest_beside(out)
    with explaining_os_errors(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with owning(out):
            _refuse_unless_ours(out)
            (new := hidden_sibling(out, "new")).mkdir()
            try:
                manifest = _fill(new, model, title, {kind: out.name}, settings)
                write_synced(new / listing.name, manifest.to_bytes())
                for path in (listing, modelfile_of(out), out):  # The GGUF comes last: once it is there, all is.
                    (new / path.name).replace(path)
                sync(out.parent)
            finally:
                shutil.rmtree(new)
    return manifest


def modelfile_of(file: Path) -> Path:
    return file.with_suffix(".Modelfile")


def _refuse_unless_ours(out: Path) -> None:
    listing, modelfile = manifest_beside(out), modelfile_of(out)
    ours = read_variants_manifest(listing).files if listing.is_file() else {}
    for path in filter(os.path.lexists, (out, modelfile)):
        if (
            path.name not in ours
            or not path.is_file()
            or (path == modelfile and record_of_file(path) != ours[path.name])
        ):
            raise UsageError(f"{path}: is there, and not as regraft wrote it. Move it, or choose another --out.")


def _fill(
    folder: Path, model: Path, title: str, names: Mapping[str, str], settings: ExportSettings
) -> VariantsManifest:
    """Writes the GGUF files and their Modelfiles into `folder`. `names` has the file's name for each type."""
    programs, whole = Converter(settings), folder / ".whole.gguf"
    refuse_unless_room(folder, settings.peak_size(open_model(model).value_count))
    graft = content_key(verify_unedited(model)) if (model / MANIFEST).is_file() else ""
    rest, naming = modelfile_settings(model), [f"--model-name={title}"]
    if settings.quantised:
        programs.convert(model, whole, "auto", naming)
    for kind, name in names.items():
        draft = folder / ".next.gguf"  # The converter would fill in any braces in the user's name.
        if kind in UNQUANTISED:
            programs.convert(model, draft, kind, naming)
        else:
            programs.quantise(whole, draft, kind)
        sync(draft.rename(folder / name))
        write_synced(modelfile_of(folder / name), f"FROM ./{name}\n{rest}".encode())
    whole.unlink(missing_ok=True)
    files = {path.name: record_of_file(path) for path in sorted(folder.iterdir())}
    return VariantsManifest(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), graft, dict(names), files)
