"""The papers' experiments, and two for anyone's data, each as a list of folds."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fas.data.dataset import Dataset
from fas.data.samples import Sample
from fas.data.splits import held_out
from fas.errors import FasError, require_choice
from fas.labels import ATTACK, BONAFIDE
from fas.settings.source import Level

MICO = {"M": "msu-mfsd", "C": "casia-fasd", "I": "replay-attack", "O": "oulu-npu"}
WCS = {"W": "wmca", "C": "cefa", "S": "casia-surf"}
SHOTS = 5


@dataclass(frozen=True)
class Fold:
    name: str
    source: Dataset
    target: Dataset
    shots: list[Sample] = field(default_factory=list)

    def fingerprint(self) -> str:
        """Of who is tested and trained on, by names that are the same on every machine."""

        def rows(samples: Sequence[Sample]) -> list[tuple[str, str, str, int]]:
            return sorted((s.domain, Path(s.video or s.origin).name, s.frame, s.label) for s in samples)

        population = rows(self.source.samples), rows(self.shots), rows(self.target.samples)
        return hashlib.sha256(repr(population).encode()).hexdigest()[:12]


def _require(data: Dataset, needed: Sequence[str]) -> None:
    present = {sample.domain for sample in data.samples}
    if missing := sorted(set(needed) - present):
        raise FasError(f"this protocol needs {', '.join(missing)}. Prepare each with `fas prepare --layout NAME`")
    if others := sorted(present - {*MICO.values(), *WCS.values(), *needed}):
        raise FasError(f"{', '.join(others)} is no part of this protocol. To train on it too, name it with --extra")


def _as_source(data: Dataset, domains: Sequence[str]) -> Dataset:
    """Across data sets, the field trains on a source's train and test splits alike. Its dev split validates."""
    source = data.where(lambda sample: sample.domain in domains)
    return replace(source, samples=[replace(s, split="train") if s.split == "test" else s for s in source.samples])


def _across(data: Dataset, names: dict[str, str], sources: str, target: str, tested: Callable[[Sample], bool]) -> Fold:
    _require(data, [names[letter] for letter in sources + target])
    held = data.where(lambda sample: sample.domain == names[target] and tested(sample))
    return Fold(f"{sources}-to-{target}", _as_source(data, [names[letter] for letter in sources]), held)


def _not_dev(sample: Sample) -> bool:
    return sample.split != "dev"


def mico(data: Dataset) -> list[Fold]:
    return [_across(data, MICO, *fold, _not_dev) for fold in (("OCI", "M"), ("OMI", "C"), ("OCM", "I"), ("ICM", "O"))]


def limited_source(data: Dataset) -> list[Fold]:
    return [_across(data, MICO, "MI", target, _not_dev) for target in "CO"]


def few_shot(data: Dataset) -> list[Fold]:
    """MICO, with five frames of each class from the target as one more source. Their subjects are not tested."""
    return [_with_shots(fold, data) for fold in mico(data)]


def _with_shots(fold: Fold, data: Dataset) -> Fold:
    domain = fold.target.samples[0].domain
    pool = [sample for sample in data.samples if sample.domain == domain]
    if not all(sample.subject for sample in pool):
        raise FasError(f"few-shot needs the subjects of {domain}, to keep the shots' out of the test set")
    # Dev subjects are outside the test set already; elsewhere the fewest possible leave it.
    pool.sort(key=lambda sample: (("dev", "train", "", "test").index(sample.split), sample.subject))
    shots: list[Sample] = []
    for label in (BONAFIDE, ATTACK):
        videos: dict[tuple[str, ...], list[Sample]] = {}
        for sample in pool:
            if sample.label == label:
                videos.setdefault(sample.recording, []).append(sample)
        middles = [frames[len(frames) // 2] for frames in videos.values()]
        subjects = {sample.subject for sample in middles[:SHOTS] + shots}
        candidates = [sample for sample in middles if sample.subject in subjects]
        if len(candidates) < SHOTS:
            raise FasError(f"few-shot needs {SHOTS} videos of each class from {domain}")
        shots += [candidates[i] for i in np.random.default_rng(0).permutation(len(candidates))[:SHOTS]]
    used = {shot.subject for shot in shots}
    return replace(fold, shots=shots, target=fold.target.where(lambda sample: sample.subject not in used))


def wcs(data: Dataset) -> list[Fold]:
    """The targets are those of FLIP's lists: WMCA and CeFA without masks, and CeFA's and SURF's dev splits."""
    for sample in data.samples:
        if sample.domain in WCS.values() and not (sample.attack_type or sample.label == BONAFIDE):
            raise FasError(f"wcs picks its targets by split and attack type, which {sample.domain}'s rows lack")
    flat = ("", "print", "replay")
    data = data.where(lambda sample: sample.domain != "cefa" or sample.attack_type != "mask")
    return [
        _across(data, WCS, "CS", "W", lambda sample: sample.attack_type in flat),
        _across(data, WCS, "SW", "C", lambda sample: sample.split == "dev"),
        _across(data, WCS, "CW", "S", lambda sample: sample.split == "dev"),
    ]


def leave_one_domain_out(data: Dataset) -> list[Fold]:
    domains = sorted({sample.domain for sample in data.samples})
    if len(domains) < 2:
        raise FasError("leave-one-domain-out needs two domains or more: a domain column, or several manifests")
    return [
        Fold(name, _as_source(data, [other for other in domains if other != name]), data.select(name, "all"))
        for name in domains
    ]


def leave_one_attack_out(data: Dataset) -> list[Fold]:
    """Tests on every attack of one type, and on the bona fide test split, or else on a fifth of the live subjects."""
    kinds = sorted({sample.attack_type for sample in data.samples if sample.label == ATTACK})
    if len(kinds) < 2 or "" in kinds:
        raise FasError("leave-one-attack-out needs an attack_type for every attack, and two types or more")
    live = [sample for sample in data.samples if sample.label == BONAFIDE]
    people = {sample.person for sample in live if sample.split == "test"} or held_out(live, 0.2, seed=0)

    def fold(kind: str) -> Fold:
        source = data.where(lambda s: s.person not in people and not (s.label == ATTACK and s.attack_type == kind))
        target = data.where(lambda s: s.attack_type == kind if s.label == ATTACK else s.person in people)
        return Fold(kind, _as_source(source, list({sample.domain for sample in source.samples})), target)

    return [fold(kind) for kind in kinds]


def siw_m(data: Dataset) -> list[Fold]:
    domain = "siw-mv2" if any(sample.domain == "siw-mv2" for sample in data.samples) else "siw-m"
    _require(data, [domain])
    return leave_one_attack_out(data.select(domain, "all"))


@dataclass(frozen=True)
class Protocol:
    folds: Callable[[Dataset], list[Fold]]
    level: Level = "video"
    published: bool = True  # it is one of the papers' own


PROTOCOLS = {
    "mico": Protocol(mico),
    "limited-source": Protocol(limited_source),
    "few-shot": Protocol(few_shot),
    "siw-m": Protocol(siw_m),
    "wcs": Protocol(wcs, "frame"),
    "leave-one-domain-out": Protocol(leave_one_domain_out, published=False),
    "leave-one-attack-out": Protocol(leave_one_attack_out, published=False),
}


def make_folds(name: str, data: Dataset, extra: Sequence[str] = ()) -> list[Fold]:
    """`extra` domains join every fold's source, and are never a target."""
    require_choice("protocol", name, PROTOCOLS)
    for domain in extra:
        data.select(domain, "all")  # which names the domains if there is no such one
    added = _as_source(data, extra).samples
    folds = PROTOCOLS[name].folds(data.where(lambda sample: sample.domain not in extra))
    for fold in folds:
        if not fold.target.samples:
            raise FasError(f"fold {fold.name} has nothing left to test on")
    return [replace(fold, source=replace(fold.source, samples=fold.source.samples + added)) for fold in folds]
