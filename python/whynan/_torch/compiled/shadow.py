"""Shows the shadow the ops of a region's sampled calls, by a replay that the recorder does not see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from whynan._torch.capture import Capture
from whynan._torch.compiled.graphs import Graph
from whynan._torch.compiled.replay import Replayer, parts_of
from whynan._torch.native import NativeCapture


class RegionShadow:
    def __init__(self, capture: Capture, graph: Graph) -> None:
        self._adapter = capture.adapter if isinstance(capture, NativeCapture) else None
        self._graph = graph

    def is_following(self) -> bool:
        """Asked once before each call."""
        return self._adapter is not None and self._adapter.shadows_ops(self._graph.ops)

    def before_call(self, args: Sequence[Any]) -> None:
        assert self._adapter is not None
        self._adapter.before_unseen_write([args[index] for index in self._graph.written])

    def after_call(self, replayer: Replayer, results: Sequence[Any], is_backward: bool) -> None:
        """Each result takes its twin's history. Without one, it counts as exact."""
        assert self._adapter is not None
        graph, inputs = self._graph, replayer.inputs
        can_repeat = inputs.can_replay and not (inputs.lost or inputs.changed())
        if not can_repeat or graph.draws or graph.has_collectives or graph.has_unknown_code:
            return
        if self._adapter.wants_shadow_replay(
            graph.ops, sum(p.tensor.nbytes for p in parts_of(inputs.values))
        ):
            for result, twin in zip(results, replayer.twins(self._adapter.only_shadow_thread), strict=False):
                self._adapter.shadow_twin(result, twin, is_backward)
