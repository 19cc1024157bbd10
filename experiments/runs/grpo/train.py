"""One GRPO run, with evaluations, checkpoints and a record. `accelerate launch` spreads it over several GPUs."""

import math
from pathlib import Path
from typing import Any

from verifier_rl.configs.grpo import GrpoRun, largest_divisor
from verifier_rl.experiments.runs import Correctness
from verifier_rl.experiments.runs.grpo.resuming import REWARD_STATE, last_checkpoint, stop_requests
from verifier_rl.experiments.runs.grpo.setup import base_policy, build_verifier, problem_sets
from verifier_rl.experiments.runs.inputs import describe_inputs
from verifier_rl.experiments.runs.records import Record, RunRecord
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.groups.transcripts import read_completion, read_prompt, text_of
from verifier_rl.rewards.protocols import RankingVerifier
from verifier_rl.trainers.grpo.reward import VerifierReward

with needs_extra("grpo"):
    import accelerate
    import datasets
    import peft
    import torch
    import transformers
    import trl

_SAMPLES = 3


def train_grpo(
    config: GrpoRun,
    out: Path,
    verifier: RankingVerifier | None = None,
    correctness: Correctness | None = None,
    shared: Path | None = None,
) -> Record:
    """Train, or resume what `out` holds, and return the run's record."""
    record = RunRecord(out, config, describe_inputs(config, None, verifier, None))
    if record.data["complete"]:
        return record.data
    training, testing = problem_sets(config)
    arguments = _arguments(config, out, len(testing))
    with accelerate.PartialState().main_process_first():
        policy = base_policy(config, shared or out)
        verifier, fit_steps = build_verifier(config, training, out / "verifier", verifier)
    start, reward_state = last_checkpoint(out)
    record.refuse_other_weights(verifier)
    record.resume_usage(verifier, reward_state.get("usage") if start else {})
    reward = VerifierReward(verifier, correctness=correctness, self_judge=config.verifier, **vars(config.reward))
    transformers.set_seed(config.seed)
    adapter = None
    if config.lora_rank:
        adapter = peft.LoraConfig(r=config.lora_rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.GRPOTrainer(
        policy,
        reward,
        arguments,
        datasets.Dataset.from_list(training),
        datasets.Dataset.from_list(testing),
        peft_config=adapter,
    )

    health = reward.health_of(trainer)
    health.load(reward_state.get("health", {}))

    def save(**changes: object) -> None:
        if trainer.is_world_process_zero():
            record.save(reward.judge_of(trainer), curve=_curve(trainer.state.log_history), **changes)

    class Recorder(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(
            self,
            args: trl.GRPOConfig,
            state: transformers.TrainerState,
            control: transformers.TrainerControl,
            **_: object,
        ) -> None:
            control.should_evaluate |= state.global_step == config.steps
            usage = record.usage(reward.judge_of(trainer))
            state.stateful_callbacks[REWARD_STATE] = {"usage": usage, "health": health.state()}
            if asked_to_stop.is_set():
                control.should_save = control.should_training_stop = True

        def on_save(self, *_: object, **__: object) -> None:
            save()

    trainer.add_callback(Recorder())
    record.begin_stretch(start)
    save(fit_steps=fit_steps)
    trainer.args.eval_on_start = start == 0
    # Of several processes, some might stop a step sooner than others, and leave those waiting.
    with stop_requests(catch=trainer.accelerator.num_processes == 1) as asked_to_stop:
        trainer.train(resume_from_checkpoint=str(out / f"checkpoint-{start}") if start else None)
    if trainer.state.global_step < config.steps:
        raise KeyboardInterrupt
    trainer.save_model(str(out / "model"))
    save(complete=True, sample_completions=_samples(trainer))
    return record.data


def _arguments(config: GrpoRun, out: Path, test_size: int) -> trl.GRPOConfig:
    gpu = torch.cuda.is_available()
    processes = accelerate.PartialState(cpu=not gpu).num_processes
    micro_batch, generated, per_process = config.batches(processes)
    interval = max(1, config.steps // config.evaluations)
    arguments = trl.GRPOConfig(
        str(out),
        max_steps=config.steps,
        num_generations=config.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=per_process // micro_batch,
        steps_per_generation=generated // micro_batch,
        max_completion_length=config.new_tokens,
        temperature=config.temperature,
        chat_template_kwargs={"enable_thinking": config.thinking},
        learning_rate=config.learning_rate,
        lr_scheduler_type="constant",
        beta=0.0,
        scale_rewards="none",
        use_vllm=config.vllm,
        vllm_gpu_memory_utilization=config.vllm_memory,
        vllm_max_model_length=config.vllm_context,
        num_generations_eval=1,
        # Batches are averaged with equal weight, so they must be of equal size.
        per_device_eval_batch_size=largest_divisor(math.ceil(test_size / processes), 4 * config.micro_batch),
        eval_strategy="steps",
        eval_steps=interval,
        save_steps=interval,
        save_total_limit=2,
        logging_steps=1,
        report_to=list(config.loggers),
        seed=config.seed,
        use_cpu=not gpu,
        bf16=gpu,
        model_init_kwargs={"dtype": "bfloat16" if gpu and config.lora_rank else "float32"},
    )
    # The keyword is the first of these in transformers 5.22, which LeRobot needs, and deprecated after it.
    arguments.gradient_checkpointing = arguments.activation_checkpointing = gpu
    return arguments


def _samples(trainer: trl.GRPOTrainer) -> list[tuple[str, str]]:
    """A few prompts of the last evaluation with their completions, which TRL keeps for its own table."""
    pairs = zip(trainer._logs["prompt"], trainer._logs["completion"], strict=True)
    texts = {text_of(read_prompt(prompt)): read_completion(completion, False).shown for prompt, completion in pairs}
    return list(texts.items())[-_SAMPLES:]


def _curve(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each evaluation, with the reward's logs of the training step before it."""
    points = {}
    health: dict[str, float] = {}
    for entry in history:
        logged = {
            name.removeprefix("verifier/"): value for name, value in entry.items() if name.startswith("verifier/")
        }
        health = logged or health
        if (success := entry.get("eval_verifier/correctness")) is not None:
            points[entry["step"]] = {"step": entry["step"], "success": success, "verifier": health}
    return list(points.values())
