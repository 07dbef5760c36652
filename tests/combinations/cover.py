"""A few cases in which every two values of different settings meet."""

import random
from itertools import combinations

_TRIES = 60


def pairs_in(case):
    return set(combinations(case.items(), 2))


def pairwise_cover(factors, seed):
    """Greedy: each case is the best of some that begin with a pair which has not met yet."""
    generator, cases = random.Random(seed), []
    missing = {
        ((first, one), (second, other))
        for first, second in combinations(factors, 2)
        for one in factors[first]
        for other in factors[second]
    }

    def grown(start):
        case = dict(start)
        for name in generator.sample(list(factors), len(factors)):
            values = generator.sample(list(factors[name]), len(factors[name]))
            case.setdefault(name, max(values, key=lambda value, name=name: gain(case | {name: value})))
        return {name: case[name] for name in factors}

    def gain(case):
        return len(pairs_in({name: case[name] for name in factors if name in case}) & missing)

    while missing:
        starts = sorted(missing, key=str)
        cases.append(max((grown(generator.choice(starts)) for _ in range(_TRIES)), key=gain))
        missing -= pairs_in(cases[-1])
    return cases
