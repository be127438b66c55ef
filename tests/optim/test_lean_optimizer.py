"""LeanOptimizer in plain loops, against the scripts, and against Spectral on the stock model."""

import copy
import io

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import ROOT, TRAIN_ROWS, metrics, run, run_ranks, saved_weights
from tiny_models import SIZES, padded_batch, tiny_model
from torch.nn.utils import clip_grad_norm_

from common.base import RunError, UsageError
from common.optim import LeanOptimizer, Spectral
from common.optim.auto_rate import USUAL_DIVERGENCE

BATCH = padded_batch(TRAIN_ROWS[:3])
PLAIN = {"replay_weight": 0, "load_best_model_at_end": False, "compare_with_base": False}


@pytest.fixture(autouse=True)
def fresh_process_state():
    yield
    AcceleratorState._reset_state(True)


def train(model, optimizer, steps, batch=BATCH):
    for _ in range(steps):
        model(**batch).loss.backward()
        optimizer.step()


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("frozen_device", [None, "disk"])
def test_it_gives_the_recipes_weights_and_average(flags, tmp_path, frozen_device):
    recipe = {"config": ROOT / "configs/recommended.yaml", "per_device_train_batch_size": 21, **PLAIN}
    out = run("train_random_linear", **flags | recipe, ema_decay=0.7, weight_decay=0.1, output_dir=tmp_path)
    model = tiny_model("llama")
    options = {"frozen_device": frozen_device, "offload_dir": frozen_device and tmp_path}
    optimizer = LeanOptimizer(model, 1e-3, **options, weight_decay=0.1, max_grad_norm=1, ema_decay=0.7)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=8, power=0.5)
    for line in metrics(out):
        assert schedule.get_last_lr()[0] == pytest.approx(line["learning_rate"], rel=1e-3)
        train(model, optimizer, 1, padded_batch(TRAIN_ROWS))
        schedule.step()
        assert optimizer.grad_norm == pytest.approx(line["grad_norm"], rel=1e-3)
    model.save_pretrained(tmp_path / "own")
    with optimizer.ema.applied():
        model.save_pretrained(tmp_path / "own/ema")
    for part in (".", "ema"):
        torch.testing.assert_close(*(saved_weights(f / part) for f in (tmp_path / "own", out)), rtol=0, atol=2e-5)
    prompt, exported = BATCH["input_ids"][:1, :4], hf.AutoModelForCausalLM.from_pretrained(tmp_path / "own")
    assert torch.equal(model.generate(prompt, max_length=9), exported.generate(prompt, max_length=9))


@pytest.mark.parametrize("frozen_device", [None, "cpu"])
def test_gradients_behave_as_torchs_own(frozen_device):
    model, stock = tiny_model("llama"), tiny_model("llama")
    optimizer = LeanOptimizer(model, 1e-3, budget=0, frozen_device=frozen_device, embedding_lr_scale=1)
    tables = [stock.model.embed_tokens.weight, stock.lm_head.weight]
    others = [weight for weight in stock.parameters() if weight not in set(tables)]
    seen = []
    for one, its in (
        (model, optimizer),
        (stock, Spectral([{"params": tables, "embedding": True}, {"params": others}], 1e-3)),
    ):
        for step in range(3):
            (7 * one(**padded_batch(TRAIN_ROWS[5:7])).loss).backward()
            its.zero_grad(set_to_none=step != 1)
            for rows in (TRAIN_ROWS[:2], TRAIN_ROWS[2:3]):
                one(**padded_batch(rows)).loss.backward()
                seen.append(clip_grad_norm_(one.parameters(), 0.5 + step))
            torch.autograd.grad(one(**BATCH).loss, one.lm_head.weight)
            if step == 1:
                seen.append(clip_grad_norm_(one.parameters(), 0.01, norm_type="inf"))
                torch.nn.utils.clip_grad_value_(one.parameters(), 0.005)
                one.lm_head.weight.grad = one.lm_head.weight.grad * -2
                one.model.norm.weight.grad = None
            its.step()
    torch.testing.assert_close(seen[:7], seen[7:], rtol=1e-4, atol=0)
    assert_same(model, stock, 2e-5)


def test_a_gradient_scaler_unscales_and_skips():
    plain, scaled = tiny_model("llama"), tiny_model("llama")
    train(plain, LeanOptimizer(plain, 1e-3, max_grad_norm=1), 2)
    optimizer, scaler = LeanOptimizer(scaled, 1e-3, max_grad_norm=1), torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(scaled(**BATCH).loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(plain, scaled)


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.bfloat16, {"frozen_device": "cpu"}), (torch.float32, {"frozen_dtype": "nf4"})],
    ids=str,
)
def test_it_resumes_exactly_whichever_state_loads_first(dtype, options, model_first):
    def build():
        model = hf.AutoModelForCausalLM.from_config(tiny_model("llama").config, dtype=dtype)
        return model, LeanOptimizer(model, 1e-2, ema_decay=0.5, **options)

    (whole, optimizer), file, batch = build(), io.BytesIO(), padded_batch(TRAIN_ROWS[:1])
    train(whole, optimizer, 3, batch)
    torch.save([whole.state_dict(), optimizer.state_dict()], file)
    train(whole, optimizer, 6, batch)
    resumed, other = build()
    loads = list(zip((resumed, other), torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True))
    for part, state in loads if model_first else reversed(loads):
        part.load_state_dict(state)
    train(resumed, other, 6, batch)
    assert_same(whole, resumed)
    with optimizer.ema.applied(), other.ema.applied():
        assert_same(whole, resumed)


def test_the_measured_rate_gives_the_usual_step_whatever_the_warm_up_and_resumes_exactly():
    def build():
        model = tiny_model("llama")
        optimizer = LeanOptimizer(model, "auto", frozen_device="cpu", total_steps=40)
        return model, optimizer, hf.get_constant_schedule_with_warmup(optimizer, 4)

    whole, resumed, moves = build(), build(), []
    model, optimizer, schedule = whole
    for step in range(12):
        before, rate = copy.deepcopy(model), optimizer.measured_rate * schedule.get_last_lr()[0]
        train(model, optimizer, 1)
        schedule.step()
        if not rate:  # the warm-up's first step
            continue
        samples = torch.tensor(optimizer.state_dict()["measured_rate"]["probe"]["rows"])
        old, new = (one(samples).logits[:, :-1].log_softmax(-1) for one in (before, model))
        moves.append([rate**2, (old.exp() * (old - new)).sum(-1).mean().item()])
        for part, other in reversed(list(zip(whole, resumed, strict=True))) if step == 7 else ():
            other.load_state_dict(part.state_dict())
    squared_rates, divergence = torch.tensor(moves[:10]).sum(dim=0)
    assert divergence / squared_rates * optimizer.measured_rate**2 == pytest.approx(USUAL_DIVERGENCE, rel=0.1)
    for _ in range(4):
        train(*resumed[:2], 1)
        resumed[2].step()
    assert_same(model, resumed[0])


def test_a_long_warm_up_is_not_measured_while_its_steps_are_lost_in_rounding():
    rates = []
    for factors in ([1] * 3, [step / 20000 for step in range(10)] + [0.1] * 3):
        model = tiny_model("llama")
        optimizer = LeanOptimizer(model, "auto", budget=0, total_steps=40)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [*factors, 1].__getitem__)
        for _ in factors:
            train(model, optimizer, 1)
            schedule.step()
        rates.append(optimizer.measured_rate)
    assert rates[1] == pytest.approx(rates[0], rel=0.3)


@pytest.mark.parametrize(
    "set_rate",
    [
        lambda optimizer, peak: torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, 9, cycle_momentum=False),
        lambda optimizer, peak: [group.update(lr=peak) for group in optimizer.param_groups],
    ],
)
def test_a_rate_in_place_of_the_measured_rates_factor_is_refused(set_rate):
    model = tiny_model("llama")
    optimizer = LeanOptimizer(model, "auto", total_steps=9)
    set_rate(optimizer, 1e-3)
    with pytest.raises(UsageError, match=r"0\.001 would hardly train"):
        train(model, optimizer, 1)
    set_rate(optimizer, 1.0)
    train(model, optimizer, 1)


def test_fp16_weights_train_only_with_a_scaled_loss():
    model = tiny_model("llama").half()
    optimizer, scaler = LeanOptimizer(model, 1e-3), torch.amp.GradScaler("cpu", init_scale=256)
    for _ in range(2):
        with pytest.raises(UsageError, match="GradScaler"):
            train(model, optimizer, 1)
        optimizer.zero_grad()
        scaler.scale(model(**BATCH).loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state_dict()["step"] == 2


def test_a_run_goes_on_unchanged_after_a_step_that_raised():
    plain, upset = tiny_model("llama"), tiny_model("llama")
    train(plain, LeanOptimizer(plain, 1e-3), 3)
    optimizer = LeanOptimizer(upset, 1e-3, ema_decay=0.5)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="would undo any training"), optimizer.ema.applied():
            train(upset, optimizer, 1)
        (upset(**BATCH).loss * torch.nan).backward()
        with pytest.raises(RunError, match="not finite"):
            optimizer.step()
        train(upset, optimizer, 1)
    assert_same(plain, upset)


def test_there_is_no_average_to_apply_without_a_decay():
    with pytest.raises(AttributeError, match="ema_decay"):
        LeanOptimizer(tiny_model("llama"), 1e-3).ema.applied()


def test_what_the_loop_writes_into_a_bf16_model_stays():
    model = tiny_model("llama").bfloat16()
    optimizer = LeanOptimizer(model, 0.0)
    model.model.norm.weight.data[:4] = 3
    train(model, optimizer, 1)
    assert model.model.norm.weight[:5].tolist() == [3, 3, 3, 3, 1]


def test_all_weights_of_an_encoder_and_decoder_train_but_those_that_were_frozen():
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=288, d_model=16, d_ff=16, d_kv=4, num_layers=2, decoder_start_token_id=0)
    model = hf.T5ForConditionalGeneration(config).eval()
    model.encoder.block[0].requires_grad_(False)
    start = copy.deepcopy(model)
    train(model, LeanOptimizer(model, 1e-3, "40%"), 4)
    moved = [not weight.equal(start.get_parameter(name)) for name, weight in model.named_parameters()]
    assert moved == [weight.requires_grad for weight in start.parameters()] and not model.training


def main(argv):
    """What each of `run_ranks`' processes does. The second starts from other norms."""
    accelerator, model = Accelerator(), tiny_model("llama")
    model.model.norm.weight.data += accelerator.process_index
    optimizer = LeanOptimizer(model, 1e-3, max_grad_norm=1)
    batch = padded_batch(TRAIN_ROWS[accelerator.process_index :][:1])
    train(model, optimizer, 3, batch)
    torch.save(model.state_dict(), f"{argv[1]}.{accelerator.process_index}.pt")
    model(**batch).loss.backward()
    with pytest.raises(UsageError, match="Pass max_grad_norm"):
        clip_grad_norm_(model.parameters(), 1)
    optimizer.zero_grad()
    wrapped = accelerator.prepare(model)
    with pytest.raises(UsageError, match="DistributedDataParallel fixes which parameters train"):
        wrapped(**batch)


def test_two_ranks_average_their_gradients_and_refuse_ddp(tmp_path):
    out = run_ranks("tests.optim.test_lean_optimizer", output_dir=tmp_path / "out")
    model = tiny_model("llama")
    optimizer = LeanOptimizer(model, 1e-3, max_grad_norm=1)
    for _ in range(3):
        sum(model(**padded_batch([row])).loss / 2 for row in TRAIN_ROWS[:2]).backward()
        optimizer.step()
    for rank in "01":
        torch.testing.assert_close(torch.load(f"{out}.{rank}.pt"), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: LeanOptimizer(model.parameters(), 1e-3), "the model itself"),
        (lambda model: LeanOptimizer(torch.nn.Linear(9, 9), 1e-3), "Use Spectral"),
        (lambda model: LeanOptimizer(torch.nn.DataParallel(model), 1e-3), "DataParallel fixes"),
        (lambda model: LeanOptimizer(model.double(), 1e-3), "float64"),
        (lambda model: LeanOptimizer(model.to("meta"), 1e-3), "has no values"),
        (lambda model: LeanOptimizer(model.model, "auto"), "needs a causal language model"),
        (lambda model: LeanOptimizer(model, "auto"), "needs total_steps"),
        (lambda model: LeanOptimizer(model, "1e-3"), "lr is a number"),
        (lambda model: LeanOptimizer(model, 1e-3, "1%"), "smallest budget that works is budget 0.002048"),
        (lambda model: LeanOptimizer(model, 1e-3, offload_dir="here"), "offload_dir has no effect"),
        (lambda model: [LeanOptimizer(model, 1e-3) for _ in range(2)], "has a LeanOptimizer already"),
        (lambda model: LeanOptimizer(model, 1e-3).step(), "found no gradients"),
        (lambda model: LeanOptimizer(model, 1e-3).load_state_dict({"state": {}}), "another optimizer's"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_cause(misuse, message):
    with pytest.raises(UsageError, match=message):
        misuse(tiny_model("llama"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.bfloat16(), "moved or cast after"),
        (lambda model: model.resize_token_embeddings(SIZES["vocab_size"] + 8, mean_resizing=False), "embed_tokens"),
        (lambda model: model.add_module("value_head", torch.nn.Linear(3, 1)), "value_head.weight was added"),
        (lambda model: model.requires_grad_(True), "was frozen or unfrozen"),
        (lambda model: model.zero_grad(), "found no gradients"),
    ],
)
def test_a_step_that_would_train_nothing_raises(change, message):
    model = tiny_model("llama")
    optimizer = LeanOptimizer(model, 1e-3)
    train(model, optimizer, 1)
    model(**BATCH).loss.backward()
    with pytest.raises(UsageError, match=message):
        change(model)
        optimizer.step()
