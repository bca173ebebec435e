"""Random numpy programs, as source text."""

import math
import random
import re

import numpy as np

WIDTH = 4
_PLACEHOLDER = re.compile(r"(?<![\w.])[SVMBKCsvmkcni](?![\w])")

# In a template, S is a scalar, V a vector, M a matrix, B a truth value, K a mask and C a complex
# vector, each made afresh. The lower-case ones are variables, n is a number and i an index.
TEMPLATES = {
    "S": """(S + S); (S - S); (S * S); (S / (1 + S**2)); (-S); abs(S); (S ** 2); (S % 1.3)
        (S // 0.7); math.sin(S); math.tanh(S); math.atan2(S, 1.5); math.sqrt(abs(S)); float(S)
        math.floor(S); math.hypot(S, S); math.copysign(S, 0.1 + S); np.cos(S); np.sign(S); int(S)
        np.exp(-S**2); min(S, S); max(S, S, S); (S if B else S); (B * S); (S + B); (1 - B)
        V[i]; V[i]; M[i, i]; V.sum(); np.mean(V); V.max(); min(V); sum(V); (V @ V); np.prod(V)
        np.linalg.norm(V); np.trace(M); K.sum(); sum(K); np.interp(S, XS, GV); ramp(S); round(S)
        np.clip(S, -1, 1); clamp(S, S); sum(x * x for x in V); GV[int(abs(S)) % 4]; abs(C[i])
        np.vdot(C, C).real; V[int(abs(S)) % 4]; len(V); (B and S); (S or S); (abs(S) ** 0.3)
        np.heaviside(S, 0.5); np.float64(S); M.sum(); sum(V[i:]); V[K].sum(); V.tolist()[i]""",
    "V": """(V + V); (V - S); (S * V); (V * V); (V / (2 + abs(V))); (-V); (V ** 2); np.sin(V)
        np.tanh(V); np.maximum(V, S); np.minimum(V, V); np.where(K, V, S); (K * V); (M @ V)
        (V @ M); np.roll(V, i); V[::-1]; V[[2, 0, 0, 3]]; M[i]; M[:, i]; M.sum(axis=0); V.copy()
        np.array([S, S, n, S]); np.array([B, n, S, B]); np.concatenate((V[1:], [S])); np.diag(M)
        np.append(K[:3], n); np.cumsum(V); np.clip(V, -1, S); np.full(4, S * 1.0); (V + GI)
        np.zeros(4); np.ones_like(V); K.astype(float); np.asarray(V); V.reshape(2, 2).T.ravel()
        np.array([x * S for x in V]); np.r_[S * 1.0, V[1:3], S]; M.max(axis=1); C.real; C.imag
        abs(C); np.pad(V[:2], 1); np.diff(V, prepend=S); (V % 1.1); scaled(V, S); (GI * S * 0.5)
        (V if B else V); np.floor(V); (K + 0.5); np.hstack([V[:0], V]); np.sign(V)""",
    "M": """np.outer(V, V); (M + M); (M * S); M.T; (M @ M); (M * V); (V[:, None] - V); np.diag(V)
        np.array([V, V, V, V]); np.zeros((4, 4)); np.roll(M, 1, axis=0); np.tanh(M); M[::-1]
        np.triu(M); np.where(M > S, M, V); np.column_stack([V, V, V, V]); M.copy()""",
    "B": """(S < S); (S >= S); (t > n); (t <= n); (n < t < n); (s > n); (s <= n); (not B)
        (B and B); (B or B); K.any(); np.all(K); K[i]; (s == n); (s != s); (y[i] < n)
        (n >= y[i])""",
    "K": "(V > S); (V <= V); (K & K); (K | K); (~K); (K ^ K); (K + K); (K * K); K[::-1]; (GV > n)",
    "C": """(V + 1j * V); (C * C); (C + S); np.exp(1j * V); C.conj(); (GC @ C); (C / (2j + V))
        np.roll(C, 1); (C ** 2); np.where(K, C, V); (C * C[i]); np.array([C[i], S, 1j, n])""",
    "statement": """s = S; s = S; v = V; v = V; v = v; m = M; m = m.T; v = m[i]; v = m[:, i]
        v = v[::-1]; s = v[i]; s += S; s *= S; v += V; v *= S; v -= v[::-1]; v /= 2; v[i] = S
        v[i] += S; v[1:] = v[:-1]; v[::2] = V[1::2]; v[:] = S; v[K] = S; v[K] *= S; m[i] = V
        m[i, i] = S; m[:, i] += V; m += M; m[1:3, 1:3] *= S; v[[0, 2]] = V[:2]; v[i] = B
        k = K; k &= K; k[i] = B; v[k0] = V[k0]; v[k1] += np.sin(v[k1])
        c = C; c *= C; c[i] = S
        c[1:] += C[:3]; v = c.real; c.imag[i] = S; np.add(V, V, out=v); bump(v, S); s, s = s, s
        np.multiply(v, S, out=v, where=K); v.fill(S); np.fill_diagonal(m, S); v = v.reshape(-1)
        np.clip(v, -1, 1, out=v); np.add.at(v, [0, 0, 2], V[1:]); s, _, s, _ = V""",
}
LEAVES = {
    "S": "s; s; t; n; y[i]",
    "V": "v; v; GV.copy()",
    "M": "m; (1 * GM)",
    "B": "(s < n); (t < n)",
}
LEAVES |= {"K": "k; (v > n)", "C": "c"}
VARIABLES = {"s": "s0 s1 s2", "v": "y v0 v1", "m": "m0 m1", "k": "k0 k1", "c": "c0 c1"}
START = """s0, s1, s2 = t, y[1], 0.5; v0, v1 = y * t, np.zeros(4); k0, k1 = y > 0, y < t
    m0, m1 = np.outer(y, GV), GM.copy(); c0, c1 = y + 1j * t, np.zeros(4, complex)"""
RESULT = "(y + v0 + 2 * v1 + m0 @ GV + GV @ m1 + k0 + s0 + s1 * GV + s2 + c0.real + c1.imag)"

# With a batch, S is a column and V has a row for each trajectory.
BATCH_TEMPLATES = {
    "S": """(S + S); (S * S); (S / (1 + S**2)); np.sin(S); (S * n); (S + GROWS); V[:, i, None]
        V.sum(axis=1, keepdims=True); V.max(-1)[:, None]; np.interp(S, XS, GV); np.maximum(S, n)
        np.linalg.norm(V, axis=-1)[..., None]; np.where(S > S, S, n); (V @ GV)[:, None]""",
    "V": """(V + V); (V - S); (S * V); (V * GV); np.tanh(V); (V @ GM); (GM @ V.T).T; V[:, ::-1]
        np.roll(V, i, axis=1); np.hstack([S, V[:, 1:3], S]); np.where(V > S, V, n); V.copy()
        np.cumsum(V, axis=1); np.einsum("ij,bj->bi", GM, V); np.zeros_like(V); (V * GBATCH)
        np.stack([V[:, i], S[:, 0], V[:, i], GROWS[:, 0]], axis=-1); abs(V + 1j * S)""",
    "statement": """s = S; v = V; v = v; v += V; v *= S; v[:, i] = S[:, 0]; v[:, 1:] += V[:, :-1]
        v[V > n] = n; v[:, i] = n; s = s + S; v = v[:, ::-1]; v[..., i] *= n""",
}
BATCH_LEAVES = {"S": "s; t", "V": "v"}
BATCH_START = "s0, s1, s2 = t, y[:, 1:2], t * GROWS; v0, v1 = y * t, np.zeros_like(y)"
ROWS = 3

HELPERS = """
def ramp(x):
    if x < -0.5:
        return 0
    return x + 0.5 if x < 1 else 1.5

def clamp(x, limit):
    return max(-abs(limit), min(x, abs(limit)))

def scaled(v, x):
    if x > 0:
        return v * x
    return v

def bump(v, x):
    v[1] += x
"""


def _split(text):
    return [item.strip() for line in text.splitlines() for item in line.split(";")]


class Program:
    """`kind` is "real", "complex" or "batch", and `function` takes states like `y0`."""

    def __init__(self, seed, kind):
        self._random, self._batch, self._branches = random.Random(seed), kind == "batch", 0
        self._templates = BATCH_TEMPLATES if self._batch else TEMPLATES
        self._leaves = BATCH_LEAVES if self._batch else LEAVES
        start, result = (
            (BATCH_START, "y + v0 + 2 * v1 + s0 + s1 * GV + s2") if self._batch else (START, RESULT)
        )
        lines = _split(start)
        if kind == "complex":
            lines = ["z = y", "y = z.real.copy()", *lines, "c0 = z"]
            result += " + c0 + 1j * c1"
        lines += [*self._block(self._random.randint(2, 7), 2), f"return {result}"]
        self.source = "def f(t, y):\n" + "".join(f"    {line}\n" for line in lines)
        rng = np.random.default_rng(seed)
        scope = {
            "np": np,
            "math": math,
            "XS": np.array([-1.0, 0.0, 0.5, 2.0]),
            "GI": np.array([3, 0, -1, 2]),
            "GV": rng.normal(size=WIDTH),
            "GM": rng.normal(size=(WIDTH, WIDTH)) / 2,
            "GC": np.exp(1j * rng.normal(size=(WIDTH, WIDTH))) / 2,
            "GROWS": rng.normal(size=(ROWS, 1)),
            "GBATCH": rng.normal(size=(ROWS, WIDTH)),
        }
        exec(HELPERS + self.source, scope)
        self.function, self.batch_dims = scope["f"], int(self._batch)
        self.y0 = np.zeros(
            (ROWS, WIDTH) if self._batch else WIDTH, complex if kind == "complex" else float
        )

    def _block(self, count, depth):
        lines = []
        for _ in range(count):
            choice = self._random.random() if depth else 1
            if choice < 0.1:
                heads = [f"for _ in range({self._random.randint(0, 3)}):"]
            elif choice < 0.25 and not self._batch:
                heads = [f"if {self._made('B', 1)}:", f"elif {self._made('B', 1)}:", "else:"]
                heads = heads[: self._random.randint(1, 3)]
            else:
                lines.append(self._made("statement", 3))
                continue
            for head in heads:
                lines += [head, *(f"    {line}" for line in self._block(2, depth - 1))]
        return lines

    def _made(self, kind, depth):
        choice = self._random.choice
        if kind == "n":
            return choice(["0", "1", "2", "0.5", "(-1.5)", "(-0.0)", "1.0", "0.37", "2.5"])
        if kind == "i":
            return choice(["0", "1", "2", "3", "-1"])
        if kind in VARIABLES:
            return choice(VARIABLES[kind].split())
        leaf = kind in self._leaves and (not depth or self._random.random() < 0.3)
        template = choice(_split((self._leaves if leaf else self._templates)[kind]))
        return _PLACEHOLDER.sub(lambda match: self._made(match[0], depth - 1), template)
