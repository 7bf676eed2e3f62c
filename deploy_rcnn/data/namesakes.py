"""Telling an annotation's own image from another of the same name, by where the other annotations found theirs."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from deploy_rcnn.data.image_index import Match, not_its_image


def find_strays(matches: Sequence[Match]) -> dict[Match, str]:
    """The matches that are likely to be another picture, each with the reason."""
    groups: dict[Hashable, list[Match]] = defaultdict(list)
    for match in matches:
        groups[match.peers].append(match)
    strays = {x: not_its_image(x.source, x.name, x.image) for peers in groups.values() for x in _far_from(peers)}
    claims = defaultdict(list)
    for match in matches:
        if not strays or match not in strays:
            claims[match.image].append(match)
    for image, rivals in claims.items():
        if len(rivals) > 1:
            strays |= _losers(image, rivals)
    return strays


def _far_from(peers: list[Match]) -> Iterable[Match]:
    """Those whose image is in a place that fits less well than another's."""
    if len({match.fit for match in peers}) == 1:
        return ()
    # The mask of a missing photograph can lie nearer than the photographs, so only the commonest suffix is compared.
    ((suffix, _),) = Counter(match.image.suffix for match in peers).most_common(1)
    start = int(peers[0].fit.named_as_source)  # files that each label one image may state its path in different ways
    best = max(match.fit[start:] for match in peers if match.image.suffix == suffix)
    return (match for match in peers if not match.fit.in_stated_folder and match.fit[start:] < best)


def _losers(image: Path, rivals: list[Match]) -> dict[Match, str]:
    """Of several annotations that lead to one image, those that fit it less well, or that mean different files."""

    def rank(match: Match) -> tuple[int, ...]:
        return match.fit._replace(split=min(match.fit.split, 0))  # a file of no split has as good a claim

    best = max(rivals, key=rank)
    losers = {
        match: f"{match.source} names {match.name}, but {image} is the image of {best.source}."
        for match in rivals
        if rank(match) < rank(best)
    }
    by_source = defaultdict(list)
    for match in rivals:
        if match not in losers:
            by_source[match.source].append(match)
    for own in by_source.values():
        exact = {match.name for match in own if match.name.endswith(image.name)} or {match.name for match in own}
        for match in own:
            if exact != {match.name}:
                losers[match] = f"{match.source} names {match.name}, and another image that {image} could be as well."
    return losers
