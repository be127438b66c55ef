"""--push_to_hub: sends the exported model and its card, and nothing else that the output folder holds."""

import contextlib
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from common.args import TrainingArguments
from common.base import RunError, UsageError
from common.base.console import say
from common.base.hub import briefly

from . import model_files
from .output_dir import PENDING_UPLOAD


def open_repository(args: TrainingArguments) -> str:
    """The id of the repository, once it exists, may be written to, and is as private as it should be."""
    api, private = HfApi(), args.hub_private_repo is not False
    with _failing_as(UsageError, "--push_to_hub found no login. Run `hf auth login`, or set HF_TOKEN."):
        user = api.whoami()
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    name = name if "/" in name else f"{user['name']}/{name}"
    for flag, value in args.inputs():
        if value.lower() == name.lower() and not flag.endswith("dataset"):
            raise UsageError(f"--push_to_hub would replace --{flag} {value}. Choose another --hub_model_id.")
    with _failing_as(UsageError, f"--push_to_hub cannot write to {name}. Check --hub_model_id and your token."):
        try:
            is_private = api.model_info(name).private
        except RepositoryNotFoundError:
            return api.create_repo(name, private=private, exist_ok=True).repo_id
        with contextlib.suppress(RepositoryNotFoundError):  # a mirror of the Hub need not offer this check
            api.auth_check(name, write=True)
    if private and not is_private:
        raise UsageError(f"{name} is public. Pass --hub_private_repo false to publish, or another --hub_model_id.")
    return name


def upload_model(args: TrainingArguments) -> None:
    """In one commit, which also removes the files of an earlier model that would override this one's."""
    folder, api = Path(args.output_dir), HfApi()
    # The adapter names its base, which may be a local path.
    files = {name: path for name, path in model_files.own_files(folder).items() if not name.startswith("adapter/")}
    if "config.json" not in files or not (folder / "summary.json").exists():
        raise RunError(f"--push_to_hub has nothing to upload, since {folder} holds no finished run.")
    (folder / PENDING_UPLOAD).touch()
    with _failing_as(RunError, f"The upload failed. The model is safe in {folder}, and the same command uploads it."):
        name = open_repository(args)
        operations: list[Any] = [CommitOperationAdd(target, path) for target, path in files.items()]
        for old in set(api.list_repo_files(name)) - files.keys():
            if any(fnmatch(old, pattern) for pattern in [*model_files.PATTERNS, *model_files.OVERRIDING]):
                operations.append(CommitOperationDelete(old))
        say(f"Uploading {len(files)} files to {name}…")
        api.create_commit(name, operations, commit_message="Upload the fine-tuned model")
    (folder / PENDING_UPLOAD).unlink()
    say(f"The model is at {api.endpoint}/{name}")


@contextlib.contextmanager
def _failing_as(kind: type[Exception], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client has no common base for its errors
        raise kind(f"{message}\n{briefly(error)}") from error
