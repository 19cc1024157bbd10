"""Train a LoRA adapter on the base model."""

import numpy as np
import torch
from tqdm import tqdm

from verifier_rl.configs.fit import FitConfig
from verifier_rl.rewards.backends.fitted.features import Features
from verifier_rl.rewards.backends.fitted.folder import adapter_weights
from verifier_rl.trainers.fit.head import PENALTIES, FeatureMatrix, Labels, Objective, extract, solve
from verifier_rl.trainers.fit.labels import Example

_EXAMPLES_PER_UPDATE = 4


def train_adapter(
    features: Features, by_row: list[list[Example]], objective: Objective, config: FitConfig, rng: np.random.Generator
) -> None:
    """Train the adapter under fixed heads that were fitted to the frozen model."""
    heads = []
    for examples in by_row:
        matrix = FeatureMatrix(extract(features, examples), per_feature=objective != "squared")
        heads.append(matrix.on_features(solve(matrix.rows, Labels(examples, objective), PENALTIES[objective][-1])))
    optimiser = torch.optim.AdamW(adapter_weights(features).values(), config.lora_learning_rate)
    examples = [example for row in by_row for example in row]
    if objective == "bradley-terry":
        examples = [example for example in examples if len(set(example.targets)) > 1]
    order = np.concatenate([rng.permutation(len(examples)) for _ in range(config.lora_epochs)])
    for step, example in enumerate(tqdm([examples[index] for index in order], desc="LoRA", leave=False), 1):
        indices, rows = zip(*features.batches(example.subjects), strict=True)
        table = torch.cat(rows)[np.argsort(np.concatenate(indices))].cpu()
        Labels([example], objective).loss(heads[example.row](table)).backward()
        if step % _EXAMPLES_PER_UPDATE == 0 or step == len(order):
            optimiser.step()
            optimiser.zero_grad()
