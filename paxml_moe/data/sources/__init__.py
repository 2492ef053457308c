"""Where documents come from. Subclass `SequenceSource` or `StreamSource` to add a source."""

from paxml_moe.data.sources.base import SequenceSource, Source, StreamSource

__all__ = ['SequenceSource', 'Source', 'StreamSource']
