"""The ids that stand for a picture's features among a sequence's tokens.

A model has one placeholder id for all pictures. In its place rlexp puts a negative id, made of the
picture's hash and the feature's number. So whatever compares or hashes ids, as packs, caches and
fingerprints do, tells two pictures apart. Only the pass through the model gets the placeholder.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from numpy import ndarray

from rlexp.errors import RunError
from rlexp.files.pictures import CODE_BITS, Picture
from rlexp.types import Example, Tokens

_NUMBER_BITS = 63 - CODE_BITS
MAX_FEATURES = 2**_NUMBER_BITS
Pictures = Mapping[int, Picture]  # by code


class _FirstId(int):
    """A picture's first id, which carries the picture wherever a tuple of ids goes."""

    picture: Picture


def ids_of(picture: Picture, features: int) -> Tokens:
    first = _FirstId(~(picture.code << _NUMBER_BITS))
    first.picture = picture
    return (first, *range(first - 1, first - features, -1))


def with_picture_ids(
    ids: Tokens, placeholder: int, pictures: Iterable[tuple[Picture, int]]
) -> Tokens:
    """Replaces the placeholders among ids, given each picture and its count of features."""
    own = (each for picture, count in pictures for each in ids_of(picture, count))
    return tuple(next(own) if each == placeholder else each for each in ids)


def start_of(ids: ndarray, length: int, pictures: Pictures) -> Tokens:
    """Returns an array's first ids with their pictures, less a picture that would be cut."""
    (rows,) = (ids < 0).nonzero()
    codes, numbers = parts_of(ids[rows])
    if (cut := rows.searchsorted(length)) < len(rows) and numbers[cut]:
        length = rows[cut - numbers[cut]]
    found = ids[:length].tolist()
    for at in np.flatnonzero((numbers == 0) & (rows < length)):
        (found[rows[at]],) = ids_of(pictures[codes[at]], 1)
    return tuple(found)


def as_placeholders(ids: Tokens, placeholder: int) -> Tokens:
    return tuple(placeholder if each < 0 else each for each in ids)


def pictures_in(sequences: Iterable[Tokens]) -> dict[int, Picture]:
    """Returns the pictures that sequences show, by code and in the order in which they come."""
    found: dict[int, Picture] = {}
    for ids in (ids for ids in sequences if ids and min(ids) < 0):
        for picture in (each.picture for each in ids if type(each) is _FirstId):
            if found.setdefault(picture.code, picture) != picture:
                raise RunError(f"The hash of the picture {picture.digest} starts as another's.")
    return found


def feature_counts(example: Example) -> list[int]:
    """Returns how many features each of an example's different pictures has."""
    sequences = example.prompt, *(each.ids for each in example.continuations)
    own = {each for ids in sequences if ids and min(ids) < 0 for each in ids if each < 0}
    return list(Counter(each >> _NUMBER_BITS for each in own).values())


def id_type(pictures: Pictures) -> type[np.signedinteger]:
    """Returns the dtype for a batch's ids. Only a picture's need 64 bits."""
    return np.int64 if pictures else np.int32


def parts_of(ids: ndarray) -> tuple[ndarray, ndarray]:
    """Returns the picture's code and the feature's number, for each of some negative ids."""
    return ~ids >> _NUMBER_BITS, ~ids & (MAX_FEATURES - 1)


def codes_in(*arrays: ndarray) -> list[int]:
    """Returns the code of each picture that ids show, in order, as often as it comes."""
    return [code for ids in arrays for code in parts_of(ids[starts_in(ids)])[0].tolist()]


def starts_in(ids: ndarray) -> ndarray:
    """Returns the places of the pictures' first ids."""
    (rows,) = (ids < 0).nonzero()
    return rows[parts_of(ids[rows])[1] == 0]
