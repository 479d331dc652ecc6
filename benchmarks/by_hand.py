"""The rivals: the usual way, and the best that can be written by hand with RLlib, torch and Ray Data."""

import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from ray.rllib.connectors.env_to_module import EnvToModulePipeline
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

_loaded = {}


def usual_module(checkpoint, module_id="default_policy"):
    return RLModule.from_checkpoint(Path(checkpoint, "learner_group/learner/rl_module", module_id)).eval()


def actor_only(checkpoint, module_id="default_policy"):
    """The module without its critic, which the usual one also runs."""
    folder = Path(checkpoint, "learner_group/learner/rl_module", module_id)
    saved = pickle.loads((folder / "class_and_ctor_args.pkl").read_bytes())
    module = saved["class"](**{**saved["ctor_args_and_kwargs"][1], "inference_only": True})
    module.set_state(pickle.loads((folder / "module_state.pkl").read_bytes()))
    return module.eval()


def cached_actor(checkpoint):
    if checkpoint not in _loaded:
        _loaded[checkpoint] = actor_only(checkpoint)
    return _loaded[checkpoint]


@torch.inference_mode()
def actions(module, obs, batch=512):
    logits = [
        module.forward_inference({"obs": part})["action_dist_inputs"] for part in torch.from_numpy(obs).split(batch)
    ]
    return (logits[0] if len(logits) == 1 else torch.cat(logits)).argmax(1).numpy()


@torch.inference_mode()
def episode_actions(module, obs):
    """A recurrent module on one whole episode."""
    state = {key: value[None] for key, value in module.get_initial_state().items()}
    result = module.forward_inference({"obs": torch.from_numpy(obs)[None], "state_in": state})
    return result["action_dist_inputs"][0].argmax(1).numpy()


def stacked_actions(module, frames, depth=4):
    """A CNN on one whole episode of single frames."""
    padded = np.concatenate([np.zeros_like(frames[:1]).repeat(depth - 1, 0), frames])
    return actions(module, np.concatenate([padded[i : i + len(frames)] for i in range(depth)], -1), 64)


def with_connectors(checkpoint):
    """RLlib's own pipelines around the actor, on a batch of one-step episodes."""
    module = actor_only(checkpoint)
    before = EnvToModulePipeline.from_checkpoint(Path(checkpoint, "env_runner/env_to_module_connector"))
    after = ModuleToEnvPipeline.from_checkpoint(Path(checkpoint, "env_runner/module_to_env_connector"))
    for connector in before.connectors:
        connector._update_stats = False

    @torch.inference_mode()
    def act(rows, batch=512):
        found = []
        for start in range(0, len(rows), batch):
            episodes = [SingleAgentEpisode(observations=[row]) for row in rows[start : start + batch]]
            shared = {"rl_module": module, "episodes": episodes, "explore": False, "shared_data": {}}
            result = after(batch=module.forward_inference(before(batch={}, **shared)), **shared)
            found.append(result.get("actions_for_env", result["actions"]))
        return np.concatenate(found)

    return act


def matrix(column):
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1).copy()


def arrow_stage(table, checkpoint):
    return table.append_column("policy_action", pa.array(actions(cached_actor(checkpoint), matrix(table["obs"]))))


def episode_stage(table, checkpoint):
    table = table.sort_by("t")
    found = episode_actions(cached_actor(checkpoint), matrix(table["obs"]))
    return table.append_column("policy_action", pa.array(found))
