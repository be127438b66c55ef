PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
QUICK_TESTS := tests/args/test_flags.py tests/args/test_config_files.py tests/data/test_formats.py \
	tests/data/test_chat.py tests/data/test_text_data.py tests/model/test_loss.py tests/optim/test_ema.py \
	tests/optim/test_schedule.py tests/optim/test_towers.py tests/scripts/test_random_linear.py

.PHONY: setup constraints demo test test-quick test-oldest gpu-check lint

setup: $(VENV)/installed

$(VENV)/installed: requirements.txt requirements-dev.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt -c constraints.txt
	touch $@

# Pins what the environment holds now, but for what depends on torch's build.
constraints:
	{ grep '^#' constraints.txt; $(BIN)/pip freeze | sed 's/+.*//' | grep == | grep -vE '^(nvidia|cuda|triton)'; } > $@.new
	mv $@.new constraints.txt

demo: setup
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		train_random_linear.py --config configs/recommended.yaml --dataset demo --per_device_train_batch_size 4 \
		--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --eval_generate --max_new_tokens 32 \
		--save_steps 0 --output_dir outputs/demo --overwrite_output_dir

test: setup
	$(BIN)/pytest -q -n 2 --dist worksteal

test-quick: setup
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK_TESTS)

# The same tests at the lower bounds of requirements.txt, in an environment of their own.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	sed -E 's/>=([0-9.]+).*/==\1/' requirements.txt > $(VENV)-oldest/requirements.txt
	$(VENV)-oldest/bin/pip install --quiet -r $(VENV)-oldest/requirements.txt hypothesis pytest-xdist torchvision trl
	$(VENV)-oldest/bin/pytest -q -n 2 --dist worksteal

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check --output_dir outputs/gpu_check

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
