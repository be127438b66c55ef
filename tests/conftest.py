import functools
import os

# Set before the libraries read them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_data_cache(tmp_path_factory):
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("data_cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tiny_models import save_tiny_model

    return functools.cache(lambda name: save_tiny_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def flags(tmp_path_factory, model_folder):
    """A short run of a tiny Llama: 21 rows in steps of 4, so that each epoch ends in a step of one row."""
    from runs import EVAL_ROWS, TRAIN_ROWS
    from tiny_models import write_rows

    folder = tmp_path_factory.mktemp("rows")
    return {
        "model_name_or_path": model_folder("llama"),
        "dataset": write_rows(folder / "train.jsonl", TRAIN_ROWS),
        "eval_dataset": write_rows(folder / "eval.jsonl", EVAL_ROWS),
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "report_to": "none",
    }


@pytest.fixture
def refusal(capsys):
    """Runs a script that must end with the given exit code, and returns its message."""
    from runs import run

    def message(script, code=2, **flags):
        with pytest.raises(SystemExit) as stop:
            run(script, **flags)
        text = capsys.readouterr().err
        assert stop.value.code == code and "Traceback" not in text
        return text

    return message
