"""Finding a model's folder: on disk, or in the cache after a download from the hub."""

import functools
from pathlib import Path

from specframe.errors import SpecframeError, first_line


def find_folder(
    name: str, files: tuple[str, ...], revision: str | None = None, *, kind: str = "model"
) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SpecframeError(f"the {kind} {name} is not a folder")
    return _download(name, files, revision, kind)


@functools.cache
def _download(name: str, files: tuple[str, ...], revision: str | None, kind: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        # Patterns match across folders, and a repository's subfolders hold other exports.
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(files), ignore_patterns="*/*"
        )
        return Path(folder)
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
    except errors.GatedRepoError:
        cause = "it is gated: accept its terms on huggingface.co and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is neither a folder nor a model on the hub that you can read"
    except Exception as error:
        cause = f"it is not a folder, and the download failed: {first_line(error)}"
    raise SpecframeError(f"cannot open the {kind} {name}: {cause}")
