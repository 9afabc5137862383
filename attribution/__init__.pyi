from .attribute_options import AttributeConfig as AttributeConfig
from .attribute_options import StudyConfig as StudyConfig
from .studies import study as study
from .tracing import attribute as attribute
