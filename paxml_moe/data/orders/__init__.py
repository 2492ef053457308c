"""In which order a corpus's examples fill the rows of batches."""

from paxml_moe.data.orders.base import SHARED, Order, Plan, State
from paxml_moe.data.orders.shuffled import Shuffled
from paxml_moe.data.orders.streamed import Streamed

__all__ = ['SHARED', 'Order', 'Plan', 'Shuffled', 'State', 'Streamed']
