"""Every setting. Flags, YAML keys and their help all come from here.

These modules import nothing heavy, so that `fas train --help` answers at once.
"""

from fas.settings.source import SourceSettings

__all__ = ["SourceSettings"]
