"""Train a policy on a gymnasium env through Tune, and print its best checkpoint.

    python trainers/train_policy.py --env CartPole-v1 --iterations 10 --output runs/cartpole

Run it again with more iterations, and it goes on from the newest checkpoint in the output folder.
"""

import click
import gymnasium
import launch
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rl_preproc import CheckpointError, best_checkpoint, start_ray

CONFIGS = {"PPO": PPOConfig, "SAC": SACConfig}


@click.command(cls=launch.Command, help=__doc__)
@click.option("--env", default="CartPole-v1", help="A gymnasium id.")
@click.option("--algorithm", type=click.Choice(list(CONFIGS)), default="PPO")
@click.option("--iterations", type=click.IntRange(1), default=10, help="In all, counting earlier runs.")
@click.option("--steps", default=2000, help="Env steps an iteration.")
@click.option("--hidden", default=64, help="The width of the two hidden layers.")
@click.option("--output", help="A folder or a URI.  [default: runs/ALGORITHM_ENV]")
@click.option("--seed", default=0)
def main(env: str, algorithm: str, iterations: int, steps: int, hidden: int, output: str | None, seed: int) -> None:
    config = (
        CONFIGS[algorithm]()
        .environment(env)
        .env_runners(num_env_runners=0)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[hidden, hidden], vf_share_layers=False))
        .reporting(min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0)
        .debugging(seed=seed)
    )
    try:
        space = gymnasium.make(env).observation_space
    except gymnasium.error.Error as error:
        raise click.BadParameter(str(error), param_hint="--env") from error
    # RLlib's default networks take only vectors and images of floats.
    if not (isinstance(space, gymnasium.spaces.Box) and len(space.shape) in (1, 3) and space.dtype == "float32"):
        config.env_runners(env_to_module_connector=lambda env, spaces, device: FlattenObservations())
    if algorithm == "PPO":
        config.training(train_batch_size_per_learner=steps, minibatch_size=min(steps, 128), num_epochs=8, lr=1e-3)
    else:
        config.training(num_steps_sampled_before_learning_starts=steps // 2)

    output = output or f"runs/{algorithm}_{env.replace('/', '_')}"
    storage, name = launch.claim(output, {"env": env, "algorithm": algorithm, "hidden": hidden})
    run = f"{storage}/{name}"
    try:
        newest = best_checkpoint(run, metric="training_iteration")
    except CheckpointError:
        newest = None
    if not newest or newest.iteration < iterations:
        start_ray()
        # Tuner.restore cannot lengthen a run that has finished, whereas `restore` starts from any checkpoint.
        tune.run(
            algorithm,
            config=config,
            name=name,
            storage_path=storage,
            restore=newest.path if newest else None,
            stop={"training_iteration": iterations},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            verbose=0,
        )
    best = best_checkpoint(run)
    click.echo(f"Best mean return: {best.score:.1f}, at iteration {best.iteration}.", err=True)
    click.echo(best.path)


if __name__ == "__main__":
    main()
