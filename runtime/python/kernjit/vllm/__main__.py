"""Prints the manifest of `vllm serve MODEL --quantization kernjit` on Hopper. It needs no GPU and no weights."""

import contextlib
import json
import sys

with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to the standard output that it finds.
    from ._manifest import manifest

    # isort: split
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.common.cli_args import FrontendArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from . import NAME

    parser = FlexibleArgumentParser(prog="python -m kernjit.vllm", description=__doc__)
    parser.add_argument("source", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    EngineArgs.add_cli_args(parser)
    FrontendArgs.add_cli_args(parser)  # They change no kernel, but users paste their whole command.
    arguments = parser.parse_args()
    arguments.model, arguments.quantization, arguments.skip_tokenizer_init = arguments.source, NAME, True
    try:
        listed = manifest(EngineArgs.from_cli_args(arguments).create_engine_config())
    except (OSError, ValueError) as error:
        parser.error(str(error))
print(json.dumps(listed, indent=1))
