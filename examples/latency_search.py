"""Searches FBNet's blocks for the largest network that keeps to a latency budget.

python examples/latency_search.py --device rtx4090 --batch 256 --budget-ms 12
"""

import argparse
import math

import optuna

import forerun

BLOCKS, CHOICES, AT_ONCE = 22, 9, 10


def quality(network: forerun.Captured) -> float:
    """Stands in for your accuracy predictor or supernet."""
    return math.log(network.parameters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--budget-ms", type=float, required=True)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--predictor", help="such as the folder that `forerun calibrate` wrote for your phone")
    parser.add_argument("--trials", type=int, default=150)
    arguments = parser.parse_args()
    scorer = forerun.Scorer(device=arguments.device, predictor=arguments.predictor, batch=arguments.batch)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    within = []
    for done in range(0, arguments.trials, AT_ONCE):
        trials = [study.ask() for _ in range(min(AT_ONCE, arguments.trials - done))]
        blocks = ([trial.suggest_categorical(f"block{n}", range(CHOICES)) for n in range(BLOCKS)] for trial in trials)
        networks = [scorer.capture(f"nas:fbnet(blocks={'x'.join(map(str, each))})") for each in blocks]
        for trial, network, latency in zip(trials, networks, scorer.score(networks), strict=True):
            # The top of the interval has to keep to the budget, since a search seeks out a predictor's mistakes.
            over_ms = latency.high - arguments.budget_ms
            study.tell(trial, -over_ms if over_ms > 0 else quality(network))
            within += [(network, latency)] * (over_ms <= 0)
    if not within:
        raise SystemExit(f"No network kept to the budget. The nearest was {-study.best_value:.3g} ms over it.")
    network, latency = max(within, key=lambda found: quality(found[0]))
    print(f"{len(within)} of {arguments.trials} networks keep to {arguments.budget_ms:g} ms. The largest:")
    print(network.name)
    print(f"{network.parameters:,} parameters; {latency.value:.2f} ms, at most {latency.high:.2f} ({latency.basis})")


if __name__ == "__main__":
    main()
