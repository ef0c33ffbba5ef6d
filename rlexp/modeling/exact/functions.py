"""Elementary functions from +, -, x and / alone, since each library rounds its own differently."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlexp.modeling.exact.sums import total

# Each constant is split so that its first part times a small integer does not round.
_LN2 = 0.693359375, -0.00021219444005469057
_HALF_PI = 1.5707963407039642, -1.3909067614167116e-08
_LOG2_E = 1.4426950408889634
_ROOT_OF_A_HALF = 0x3FE6A09E667F3BCD  # its bits, as a float64
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(7)]
# Abramowitz and Stegun, formula 7.1.26, whose error is below 1.5e-7.
_ERF = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_GELU_CUBIC, _GELU_SLOPE = 0.044715, math.sqrt(8 / math.pi)
# By dtype: the degree of exp's series, its largest argument, and the integer form of a float.
_EXP = {
    torch.float32: (7, 87, torch.int32, 127, 23),
    torch.float64: (13, 708, torch.int64, 1023, 52),
}


def exp(values: Tensor) -> Tensor:
    power, rest = _exp_parts(values)
    return power * (rest + 1)


def expm1(values: Tensor) -> Tensor:
    power, rest = _exp_parts(values)
    return (power * rest + (power - 1)).where(power < math.inf, power)


def log(values: Tensor) -> Tensor:
    """Sums the series of 2 atanh((m - 1) / (m + 1)), for a mantissa m near 1, in float64."""
    bits = values.double().view(torch.int64)
    exponent = (bits - _ROOT_OF_A_HALF) >> 52
    mantissa, exponent = (bits - (exponent << 52)).view(torch.float64), exponent.double()
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 21, 2)])
    result = (exponent * _LN2[0] + (exponent * _LN2[1] + series)).to(values.dtype)
    # At 0, below it and at infinity, every library agrees.
    return result.where((values > 0) & (values < math.inf), values.log())


def log1p(values: Tensor) -> Tensor:
    return values.where(values.abs() < 2.0**-26, log(values.double() + 1).to(values.dtype))


def sqrt(values: Tensor) -> Tensor:
    """Returns the correctly rounded root of a float32, even if the library's last bit is off."""
    return values.double().sqrt().to(values.dtype)


def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    if not isinstance(exponent, Tensor) and float(exponent).is_integer() and abs(exponent) <= 16:
        first, *others = [base] * int(abs(exponent)) or [torch.ones_like(base)]
        result = math.prod(others, start=first) if others else first.clone()
        return result if exponent >= 0 else 1 / result
    size = exp(log(base.double().abs()) * exponent).to(base.dtype)
    stock = base**exponent  # Every library agrees on its sign, and on 0, 1 and what is not finite.
    return size.copysign(stock).where(size.isfinite() & stock.isfinite(), stock)


def sin(values: Tensor, quarter_turns: int = 0) -> Tensor:
    turns = (values.double() * (2 / math.pi)).round()
    rest = values.double() - turns * _HALF_PI[0] - turns * _HALF_PI[1]
    quadrant, square = turns.long() + quarter_turns, rest * rest
    size = _polynomial(square, _COSINE).where(quadrant & 1 == 1, rest * _polynomial(square, _SINE))
    return size.where(quadrant & 2 == 0, -size).to(values.dtype)


def cos(values: Tensor) -> Tensor:
    return sin(values, quarter_turns=1)


def tanh(values: Tensor) -> Tensor:
    less = expm1(values.abs() * -2)
    return (less / (less + 2)).copysign(values)


def erf(values: Tensor) -> Tensor:
    size = values.double().abs()
    ratio = 1 / (size * _ERF[0] + 1)
    tail = ratio * _polynomial(ratio, _ERF[1]) * exp(-size * size)
    return (1 - tail).to(values.dtype).copysign(values)


def sigmoid(values: Tensor) -> Tensor:
    return 1 / (exp(-values) + 1)


def softplus(values: Tensor) -> Tensor:
    return values.clamp(min=0) + log1p(exp(-values.abs()))


def silu(values: Tensor) -> Tensor:
    return values * sigmoid(values)


def silu_backward(grad: Tensor, values: Tensor) -> Tensor:
    gate = sigmoid(values)
    return grad * gate * (values * (1 - gate) + 1)


def gelu(values: Tensor, approximate: str) -> Tensor:
    return values * _gelu_gate(values, approximate)


def gelu_backward(grad: Tensor, values: Tensor, approximate: str) -> Tensor:
    gate, square = _gelu_gate(values, approximate), values * values
    if approximate == "tanh":
        slope = gate * (1 - gate) * (square * (3 * _GELU_CUBIC) + 1) * _GELU_SLOPE
    else:
        slope = exp(square * -0.5) * (1 / math.sqrt(math.tau))
    return grad * (values * slope + gate)


def softmax(logits: Tensor) -> Tensor:
    weights = exp(logits - logits.amax(-1, keepdim=True))
    return weights / total(weights)


def softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    return weights * (grad - total(grad * weights))


def exp_total(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's largest logit, and the sum of exp(logit - largest)."""
    largest = logits.amax(-1, keepdim=True)
    return largest, total(exp(logits - largest))


def log_softmax_backward(grad: Tensor, logprobs: Tensor) -> Tensor:
    return grad - exp(logprobs) * total(grad)


def _gelu_gate(values: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":  # (1 + tanh(x)) / 2 = sigmoid(2x)
        return sigmoid(values * (values * values * _GELU_CUBIC + 1) * _GELU_SLOPE)
    return (erf(values * math.sqrt(0.5)) + 1) * 0.5


def _exp_parts(values: Tensor) -> tuple[Tensor, Tensor]:
    """Writes exp(x) as 2^n (1 + rest). 2^n is 0 or infinity where it would leave normal numbers."""
    degree, limit, integer, bias, mantissa_bits = _EXP[values.dtype]
    bounded = values.clamp(-limit, limit)
    count = (bounded * _LOG2_E).round()
    small = bounded - count * _LN2[0] - count * _LN2[1]
    rest = small * _polynomial(small, [1 / math.factorial(n + 1) for n in range(degree)])
    power = ((count.to(integer) + bias) << mantissa_bits).view(values.dtype)
    return power.masked_fill(values < -limit, 0).masked_fill(values > limit, math.inf), rest


def _polynomial(values: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluates by Horner's rule. The constant comes first."""
    result = values * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * values
    return result + coefficients[0]
