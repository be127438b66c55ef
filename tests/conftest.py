import functools
import gc
import os

# Set before the libraries read them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # or the recipe would take bf16 on a CPU that has it
os.environ["ACCELERATE_USE_CPU"] = "true"  # test_cuda.py starts its own processes
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import's look for GPUs spoils the fork server

import pytest


def pytest_collection_finish():
    gc.freeze()  # or each run's garbage collection would go through all that was imported


@pytest.fixture(scope="module", autouse=True)
def later_imports_frozen():
    yield
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session")
def vision_flags(tmp_path_factory):
    """Flags for a short run of a tiny vision-language model. In chat, most rows have no image."""
    from PIL import Image
    from tiny_models import write_rows
    from tiny_vlms import RETRIEVAL, save_tiny_vlm

    folder = tmp_path_factory.mktemp("images")
    colours = ["red", "green", "blue", "navy", "gold", "pink", "grey"]
    for colour in colours:
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
    captions = [{"image": f"{colours[i % 7]}.png", "caption": f"{colours[i % 7]} {'x' * (i % 2)}"} for i in range(9)]
    captions[3]["caption"] = captions[0]["caption"]
    questions = [{"image": f"{colour}.png", "question": "Colour?", "answer": colour} for colour in colours[:3]]
    questions += [{"question": f"Say {'a' * i}", "answer": "a" * i} for i in range(1, 7)]

    @functools.cache
    def for_model(name):
        rows = write_rows(folder / f"{name}.jsonl", captions if name in RETRIEVAL else questions)
        return {
            "model_name_or_path": save_tiny_vlm(name, folder / name),
            "dataset": rows,
            "eval_dataset": rows,
            "max_steps": 6,
            "per_device_train_batch_size": 4,
            "learning_rate": 1e-3,
            "vision_layer_decay": 0.9,
            "language_layer_decay": 0.8,
            "logging_steps": 1,
            "report_to": "none",
        }

    return for_model
