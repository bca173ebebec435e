"""Stand-ins for `scipy.integrate.solve_ivp` and `scipy.integrate.odeint`."""

from optcontrol.compat.scipy.ivp import solve_ivp
from optcontrol.compat.scipy.odepack import odeint

__all__ = ["odeint", "solve_ivp"]
