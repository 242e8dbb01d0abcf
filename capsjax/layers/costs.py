"""Multiply-adds of each method's equations as written, for one set of inputs.

They count the products that are summed over an axis, whichever path really computes them, and
leave out elementwise work such as softmax. The arguments are m inputs of dimension d, n outputs
of dimension e, the number of rounds r, and whether this is the class layer.
"""


def dynamic(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The votes, r weighted sums and r − 1 agreements."""
    return m * n * e * (d + 2 * (r or 3) - 1)


def modified(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The votes, r weighted sums and r − 1 norms."""
    r = r or 3
    return m * n * e * (d + r) + (r - 1) * n * e


def uniform(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The votes and one weighted sum."""
    return m * n * e * (d + 1)


def prototype(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The projection, the affinities, the weighted sum and the output layer."""
    return m * d * e + 2 * m * n * e + n * e * e


def heinsen(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The input gates, r outputs, and r − 1 predictions with their scores."""
    return m * d + (2 * (r or 2) - 1) * n * d * (m + e)


def self_routing(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The routing logits and activations; in a hidden layer also the votes and their mean."""
    return m * n * (d + 1) + (0 if final else m * n * e * (d + 1))


def mixture(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """EM and VB: the matrix votes, r means, r variances and r − 1 distances."""
    return m * n * e * (round(e**0.5) + 3 * (r or 3) - 1)


def attention(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> int:
    """The votes, their agreement with their sum, and the weighted sum."""
    return m * n * e * (d + 2)


def unknown(m: int, d: int, n: int, e: int, r: int | None, final: bool) -> None:
    """A user's own method has no count."""
