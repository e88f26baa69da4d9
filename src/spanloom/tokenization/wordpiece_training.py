"""Learns WordPiece tokens by merging the commonest pair of neighbours. `tokenizers` 1.x has no trainer."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise

SUBWORD_PREFIX = "##"
_MIN_COUNT = 2
_Pair = tuple[int, int]


def learn_tokens(word_counts: Mapping[str, int], first_tokens: list[str], size: int) -> list[str]:
    """Return `first_tokens` and the merged ones, at most `size` in all. Of equally common pairs, the lowest ids win.

    `first_tokens` has each character of the alphabet, alone and after the prefix. Other characters are skipped.
    """
    tokens = list(first_tokens)
    ids = {token: id_ for id_, token in enumerate(tokens)}
    words = [_character_ids(word, ids) for word in word_counts]
    counts = list(word_counts.values())
    pair_counts: Counter[_Pair] = Counter()
    words_with: defaultdict[_Pair, list[int]] = defaultdict(list)  # It may list a word twice, or one that has changed.
    for index, word in enumerate(words):
        for pair in pairwise(word):
            pair_counts[pair] += counts[index]
            words_with[pair].append(index)

    heap = [(-count, pair) for pair, count in pair_counts.items()]
    heapq.heapify(heap)
    while heap and len(tokens) < size:
        negated_count, best = heapq.heappop(heap)
        if pair_counts[best] < _MIN_COUNT:
            continue
        if -negated_count != pair_counts[best]:  # Another merge has changed its count.
            heapq.heappush(heap, (-pair_counts[best], best))
            continue
        token = tokens[best[0]] + tokens[best[1]].removeprefix(SUBWORD_PREFIX)
        merged_id = ids.setdefault(token, len(tokens))
        if merged_id == len(tokens):
            tokens.append(token)
        new_pairs = set()
        for index in set(words_with.pop(best)):
            for pair, change in _merge(words[index], best, merged_id):
                pair_counts[pair] += change * counts[index]
                if change > 0:
                    words_with[pair].append(index)
                    new_pairs.add(pair)
        del pair_counts[best]
        for pair in new_pairs:
            heapq.heappush(heap, (-pair_counts[pair], pair))
    return tokens


def _character_ids(word: str, ids: Mapping[str, int]) -> list[int]:
    characters = (word[0], *(SUBWORD_PREFIX + character for character in word[1:]))
    return [ids[character] for character in characters if character in ids]


def _merge(word: list[int], pair: _Pair, merged_id: int) -> list[tuple[_Pair, int]]:
    """Replace each occurrence of `pair` in `word`. Return the neighbouring pairs that it loses (-1) and gains (1)."""
    first, second = pair
    changes = []
    index = 0
    while index < len(word) - 1:
        if word[index] == first and word[index + 1] == second:
            word[index : index + 2] = [merged_id]
            if index > 0:
                changes += [((word[index - 1], first), -1), ((word[index - 1], merged_id), 1)]
            if index < len(word) - 1:
                changes += [((second, word[index + 1]), -1), ((merged_id, word[index + 1]), 1)]
        index += 1
    return changes
