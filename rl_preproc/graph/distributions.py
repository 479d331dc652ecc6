"""Action distributions over a network's `dist_inputs`, with randomness passed in as uniform noise."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import torch
from gymnasium.spaces import Box, Space

from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.parts import TensorsByName
from rl_preproc.spaces import categories, format_space, leaves, unnest

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# From this many standard deviations on, so many terms of a continued fraction beat float32's erf.
_TAIL_START = 2.0
_TAIL_TERMS = 24


class AtBounds(NamedTuple):
    """Masks of the values of an action that were clipped to their lower or their upper bound."""

    low: torch.Tensor
    high: torch.Tensor


def log_normal_cdf(z: torch.Tensor) -> torch.Tensor:
    """torch.special.log_ndtr in operations that ONNX has."""
    central = (0.5 + 0.5 * torch.erf(z.clamp(min=-_TAIL_START) / math.sqrt(2))).log()
    # Laplace: the tail's mass is the density over x + 1 / (x + 2 / (x + 3 / ...)).
    x = fraction = (-z).clamp(min=_TAIL_START)
    for term in range(_TAIL_TERMS, 0, -1):
        fraction = x + term / fraction
    tail = -0.5 * x * x - _HALF_LOG_TAU - fraction.log()
    return torch.where(z < -_TAIL_START, tail, central)


class Categorical:
    offers = frozenset({"sampled_action", "probs", "entropy", "logp"})

    def __init__(self, space: Space, temperature: float = 1.0) -> None:
        self.sizes = categories(space) or []
        self.width, self.temperature = sum(self.sizes), temperature

    def _parts(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return x.split(self.sizes, 1) if len(self.sizes) > 1 else (x,)

    def _log_probs(self, x: torch.Tensor) -> torch.Tensor:
        return _join([part.log_softmax(1) for part in self._parts(x / self.temperature)])

    def greedy(self, x: torch.Tensor) -> torch.Tensor:
        return _join([part.argmax(1, keepdim=True) for part in self._parts(x)])

    def sample(self, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return self.greedy(x / self.temperature - (-noise.log()).log())

    def probs(self, x: torch.Tensor) -> torch.Tensor:
        return self._log_probs(x).exp()

    def entropy(self, x: torch.Tensor) -> torch.Tensor:
        log_probs = self._log_probs(x).clamp(min=-1e30)  # A masked logit of -inf adds nothing.
        return -(log_probs.exp() * log_probs).sum(1)

    def logp(self, x: torch.Tensor, action: torch.Tensor, clipped: None = None) -> torch.Tensor:
        action = action.reshape(-1, len(self.sizes)).long()
        parts = self._parts(self._log_probs(x))
        return _join([part.gather(1, action[:, i : i + 1]) for i, part in enumerate(parts)]).sum(1)


class Gaussian:
    offers = frozenset({"sampled_action", "entropy", "logp"})

    def __init__(self, space: Box) -> None:
        self.size = math.prod(space.shape)
        self.width = 2 * self.size

    def _log_std(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, self.size :]

    def greedy(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, : self.size]

    def sample(self, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        normal = (-2 * noise[:, : self.size].log()).sqrt() * (math.tau * noise[:, self.size :]).cos()
        return x[:, : self.size] + self._log_std(x).exp() * normal

    def entropy(self, x: torch.Tensor) -> torch.Tensor:
        return (self._log_std(x) + 0.5 + _HALF_LOG_TAU).sum(1)

    def logp(self, x: torch.Tensor, action: torch.Tensor, clipped: AtBounds | None = None) -> torch.Tensor:
        """The log density; for a value that was clipped, the log of the mass that clipping moves to its bound."""
        action = action.reshape(-1, self.size).float()
        normal, log_slope = self._unsquashed(action)
        z = (normal - x[:, : self.size]) / self._log_std(x).exp()
        density = -0.5 * z * z - self._log_std(x) - _HALF_LOG_TAU - log_slope
        if clipped is None:
            return density.sum(1)
        low, high = self._reachable(action, AtBounds(*(mask.reshape(-1, self.size) for mask in clipped)))
        mass = log_normal_cdf(torch.where(low, z, -z))
        mass = torch.where(low & high, torch.zeros_like(mass), mass)  # Equal bounds leave only one action.
        return torch.where(low | high, mass, density).sum(1)

    def _unsquashed(self, action: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """The normal draw that gives this action, and the log of the slope between them."""
        return action, 0.0

    def _reachable(self, action: torch.Tensor, clipped: AtBounds) -> AtBounds:
        """Those of the bounds that a draw can pass."""
        return clipped


class SquashedGaussian(Gaussian):
    """SAC's distribution. On the new stack RLlib's greedy action is the mean itself, not its tanh."""

    offers = frozenset({"sampled_action", "logp"})

    def _log_std(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, self.size :].clamp(-5, 2)

    def sample(self, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return super().sample(x, noise).tanh()

    def _unsquashed(self, action: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        y = action.clamp(-1 + 1e-6, 1 - 1e-6)
        up, down = (1 + y).log(), (1 - y).log()
        return (up - down) / 2, up + down

    def _reachable(self, action: torch.Tensor, clipped: AtBounds) -> AtBounds:
        # No mass lies beyond -1 or 1, so there RLlib's density just inside stands.
        return AtBounds(clipped.low & (action > -1), clipped.high & (action < 1))


class OldSquashedGaussian(SquashedGaussian):
    def greedy(self, x: torch.Tensor) -> torch.Tensor:
        return super().greedy(x).tanh()


def _join(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Distribution:
    """One independent distribution for each leaf of an action space, as in RLlib's default models."""

    def __init__(self, space: Space, box: type[Gaussian] = Gaussian, temperature: float = 1.0) -> None:
        self._box, self._temperature = box, temperature
        self.heads: dict[str, Any] = {leaf.name: self.head_for(leaf.space) for leaf in leaves(space, "action")}
        self.offers = frozenset.intersection(*(head.offers for head in self.heads.values()))
        self.width = sum(head.width for head in self.heads.values())

    def head_for(self, space: Space) -> Categorical | Gaussian:
        if categories(space):
            return Categorical(space, self._temperature)
        if isinstance(space, Box) and space.dtype.kind == "f":  # type: ignore[union-attr]
            return self._box(space)
        raise UnsupportedError(f"{format_space(space)} actions of type {space.dtype} are not supported.")

    def _split(self, x: torch.Tensor) -> list[tuple[str, Any, torch.Tensor]]:
        widths = [head.width for head in self.heads.values()]
        parts = x.split(widths, 1) if len(widths) > 1 else (x,)
        return [(name, head, part) for (name, head), part in zip(self.heads.items(), parts)]

    def greedy(self, x: torch.Tensor) -> TensorsByName:
        return {name: head.greedy(part) for name, head, part in self._split(x)}

    def sample(self, x: torch.Tensor, noise: torch.Tensor) -> TensorsByName:
        return {name: head.sample(part, u) for (name, head, part), (*_, u) in zip(self._split(x), self._split(noise))}

    def probs(self, x: torch.Tensor) -> torch.Tensor:
        return _join([head.probs(part) for _, head, part in self._split(x)])

    def entropy(self, x: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, sum(head.entropy(part) for _, head, part in self._split(x)))

    def logp(self, x: torch.Tensor, action: TensorsByName, clipped: dict[str, AtBounds]) -> torch.Tensor:
        logps = (head.logp(part, action[name], clipped.get(name)) for name, head, part in self._split(x))
        return cast(torch.Tensor, sum(logps))


class UserDistribution:
    """A user's own RLlib distribution class. It has no way to take noise, so only its mode is offered."""

    offers: frozenset[str] = frozenset()
    width = 0

    def __init__(self, space: Space, cls: Any) -> None:
        self.space, self.cls = space, cls

    def greedy(self, x: torch.Tensor) -> TensorsByName:
        return unnest(self.space, "action", self.cls.from_logits(x).to_deterministic().sample())
