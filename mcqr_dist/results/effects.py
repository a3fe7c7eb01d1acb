"""A fit's absorbed effects as they are saved, shown and looked up."""

from base64 import b64decode, b64encode
from typing import TYPE_CHECKING

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.factors import JOINER, Factor, FactorEffects
from mcqr_dist.errors import InputError
from mcqr_dist.results.record import Record
from mcqr_dist.saved import SavedFactor

if TYPE_CHECKING:
    import pandas as pd

_DOUBLES = "<f8"


def saved_factor(factor: Factor, values: Floats) -> SavedFactor:
    """Millions of effects (levels, d) would take seconds to write and read as JSON numbers."""
    text = b64encode(values.astype(_DOUBLES).tobytes()).decode()
    return {"name": factor.name, "n_levels": len(values), "levels": factor.labels, "effects": text}


def factor_effects(fit: Record) -> list[FactorEffects]:
    found = []
    for saved in fit.absorbed or ():
        try:
            flat = np.frombuffer(b64decode(saved["effects"], validate=True), _DOUBLES)
            values = flat.reshape(len(saved["levels"]), len(fit.responses))
        except ValueError as error:
            raise InputError(f"The saved effects of {saved['name']} are damaged: {error}.") from error
        found.append(FactorEffects(Factor(saved["name"], saved["levels"]), values))
    return found


def effects_frame(fit: Record) -> "pd.DataFrame":
    import pandas as pd

    if not (factors := factor_effects(fit)):
        raise InputError('This fit has no absorbed effects. A formula such as "y ~ x | firm + year" has.')
    names = np.repeat([factor.name for factor in factors], [len(factor.labels) for factor in factors])
    labels = [label.replace(JOINER, ":") for factor in factors for label in factor.labels]
    codes, levels = zip(*(pd.factorize(np.array(part, object)) for part in (names, labels)), strict=True)
    index = pd.MultiIndex(levels, codes, names=["factor", "level"], verify_integrity=False)
    return pd.DataFrame(np.vstack([factor.values for factor in factors]), index, fit.responses)
