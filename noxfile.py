"""`uvx nox -s demo` and `uvx nox -s test`: as `make` does, but on any system, and with a torch for its GPU."""

import os
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["setup"]

VENV = Path(".venv").absolute()
ENV = {"VIRTUAL_ENV": str(VENV)}
DEMO = """
    train_random_linear.py --config configs/recommended.yaml --dataset demo --per_device_train_batch_size 4
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --eval_generate --max_new_tokens 32
    --save_steps 0 --output_dir outputs/demo --overwrite_output_dir
"""


@nox.session
def setup(session: nox.Session) -> None:
    """Install into .venv. UV_TORCH_BACKEND names a build of torch, such as cu126 or xpu."""
    if not VENV.exists():
        session.run("uv", "venv", "--python", "3.11", VENV)
    install = ["uv", "pip", "install", "-r", "requirements.txt", "-r", "requirements-dev.txt", "-c", "constraints.txt"]
    try:
        session.run(*install, "--torch-backend", os.environ.get("UV_TORCH_BACKEND", "auto"), env=ENV)
    except nox.command.CommandFailed:
        session.warn("Taking PyPI's torch instead. On Windows, it has no GPU support.")
        session.run(*install, env=ENV)


@nox.session(requires=["setup"])
def demo(session: nox.Session) -> None:
    """Teach SmolLM2-135M ten facts."""
    session.run("uv", "run", "python", *DEMO.split(), *session.posargs, env=ENV)


@nox.session(requires=["setup"])
def test(session: nox.Session) -> None:
    """Run the tests. Words after `--` go to pytest."""
    session.run("uv", "run", "pytest", "-q", "-n", "2", "--dist", "worksteal", *session.posargs, env=ENV)
