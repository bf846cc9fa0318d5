"""How far a mean can stray by chance."""

_STUDENT_95 = {1: 12.71, 2: 4.30, 3: 3.18}


def student_95(freedom: int) -> float:
    """The two-sided 95% point of Student's t, for one degree of freedom or more."""
    return _STUDENT_95.get(freedom, 1.96 + 2.37 / freedom + 3.3 / freedom**2)
