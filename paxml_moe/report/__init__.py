"""Job folders as one self-contained HTML page, with the scaling laws that their runs give."""

from paxml_moe.report.document import Report, write

__all__ = ['Report', 'write']
