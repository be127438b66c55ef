"""Sends curves and pictures to the trackers of --report_to. They get no row of the data."""

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from .pictures import run_picture

_PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "comet_ml": "COMET_PROJECT_NAME"}
_BOARD_WIDTH = 330  # TensorBoard shrinks a wider picture, and its labels with it


class Trackers:
    def __init__(self, accelerator: Accelerator, name: str, config: dict[str, Any], done: int) -> None:
        options = {"tensorboard": {"purge_step": done + 1 if done else 0}}  # hides the steps that are redone
        # Accelerate would give each tracker `name` as its project, which wins over the tracker's own variable.
        projects = {kind: os.environ.get(variable) for kind, variable in _PROJECT_VARIABLES.items()}
        accelerator.log_with = [
            LOGGER_TYPE_TO_CLASS[str(kind)](project) if (project := projects.get(str(kind))) else kind
            for kind in accelerator.log_with
        ]
        accelerator.init_trackers(name, init_kwargs=options)
        self._others = [tracker for tracker in accelerator.trackers if tracker.name != "tensorboard"]
        self._board = next((tracker.writer for tracker in accelerator.trackers if tracker not in self._others), None)
        self._layer_board: Any = None
        for tracker in self._others:  # TensorBoard would show the config as a second, empty run
            tracker.store_init_configuration(config)

    def layers(self, step: int, layers: dict[str, dict[str, float]]) -> None:
        """In TensorBoard these many curves are a run of their own, so that they do not bury the main ones."""
        curves = {f"weight_{key}/{layer}": value for layer, norms in layers.items() for key, value in norms.items()}
        for tracker in self._others:
            tracker.log(curves, step=step)
        if self._board:
            folder = Path(self._board.log_dir, "layers")
            self._layer_board = self._layer_board or type(self._board)(folder, purge_step=step)
            for tag, value in curves.items():
                self._layer_board.add_scalar(tag, value, step)
            self._layer_board.flush()

    def turns(self, step: int, modules: list[str], turns: list[list[Any]]) -> None:
        if self._board and turns:
            picture = np.array(run_picture([], modules, turns, step, _BOARD_WIDTH))
            self._board.add_image("train/which_layers_trained_when", picture, step, dataformats="HWC")

    def close(self) -> None:
        if self._layer_board:
            with contextlib.suppress(OSError):  # this must not hide an earlier error
                self._layer_board.close()
