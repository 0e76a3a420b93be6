"""What is known of each parameter: its name, whether it was loaded, and whether ranks share it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from whynan._patches import Patches
from whynan._torch.capture import frames
from whynan._torch.frames import COMPILED


@dataclass(slots=True)
class Facts:
    id: int
    storage: Any  # a weak reference
    name: str = ""
    searches: int = 0  # for its name
    bit: int = 0  # see idle_sources in training/training_tracker.h


class Parameters:
    def __init__(self) -> None:
        self._facts: dict[int, Facts] = {}  # by address
        self._ids = itertools.count(1)
        self._loaded: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._wrappers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    def install(self, patches: Patches) -> None:
        patches.precede(Module, "load_state_dict", self._note_loading)
        patches.precede(DistributedDataParallel, "__init__", self._note_wrapper)

    def _note_loading(self, module: Module, *_: Any, **__: Any) -> None:
        self._loaded.update({id(part): part for part in module.modules()})

    def _note_wrapper(self, wrapper: Module, *_: Any, **__: Any) -> None:
        self._wrappers[id(wrapper)] = wrapper

    def facts_of(self, weights: Sequence[torch.Tensor]) -> list[Facts]:
        facts = [self._find(weight) or self._add(weight) for weight in weights]
        # A module may first run some steps after its parameters were met.
        if any(not one.name and one.searches < 4 for one in facts):
            names = {id(weight): name for name, weight, _ in in_modules()}
            for one, weight in zip(facts, weights, strict=True):
                one.name = one.name or names.get(id(weight), "")
                one.searches += 1
        return facts

    def _find(self, weight: torch.Tensor) -> Facts | None:
        """A tensor at the same address is another one if the memory is gone."""
        facts = self._facts.get(id(weight))
        return facts if facts is not None and not facts.storage.expired() else None

    def forget_freed(self) -> None:
        self._facts = {key: facts for key, facts in self._facts.items() if not facts.storage.expired()}

    def _add(self, weight: torch.Tensor) -> Facts:
        key = id(weight)
        # `torch.utils.swap_tensors` refuses a tensor with a weak reference, so its storage gets that.
        storage = getattr(weight, "_local_tensor", weight).untyped_storage()
        facts = self._facts[key] = Facts(next(self._ids), StorageWeakRef(storage))  # type: ignore[no-untyped-call]
        return facts

    def looks_fixed(self, weight: torch.Tensor, module: Module) -> bool:
        was_loaded = id(module) in self._loaded or getattr(weight, "_is_hf_initialized", False)
        return was_loaded or not module.training

    def replicas(self) -> set[int]:
        """The addresses of the parameters that are to be alike on every rank."""
        found = set()
        for wrapper in list(self._wrappers.values()):
            group = getattr(wrapper, "process_group", None)
            if group is not None and torch.distributed.is_initialized():
                is_everywhere = group.size() == torch.distributed.get_world_size()
                named = wrapper.get_submodule("module").named_parameters() if is_everywhere else ()
                ignored = vars(wrapper).get("parameters_to_ignore", ())
                found |= {id(weight) for name, weight in named if name not in ignored}
        return found


def in_modules() -> Iterator[tuple[str, torch.Tensor, Module]]:
    """Each parameter of the modules that have run, with its name and its owner."""
    roots = frames.roots()
    for root in roots:
        label = f"{frames.label_of(root)}." if len(roots) > 1 else ""
        for path, module in root.named_modules():
            prefix = label + "".join(f"{part}." for part in path.split(".") if part and part != COMPILED)
            for name, weight in module._parameters.items():
                if weight is not None:
                    yield prefix + name, weight, module
