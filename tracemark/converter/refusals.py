from tracemark.ir.refusals import Unsupported as Unsupported
