"""The options that `pt2 check` and `pt2 export` share. Each has the name of its keyword."""

import click

from pt2kit._cli.shared import options
from pt2kit._data.processors.tasks import AUTO_CLASSES, DTYPES

checking = options.together(
    click.option("--strict", is_flag=True, help="Judge strict export, which uses dynamo."),
    click.option("--decompose", is_flag=True, help="Also judge lowering to core ATen."),
    options.tolerances,
    click.option("--text", multiple=True, help="Text for the example. Repeat it for a batch."),
    click.option("--image", multiple=True, metavar="FILE", help="Likewise, an image."),
    click.option(
        "--processor", metavar="hf:ID", help="The model whose processor reads --text and --image."
    ),
    click.option(
        "--task",
        type=click.Choice(list(AUTO_CLASSES)),
        metavar="TASK",
        help=f"Load hf:ID for this task: {', '.join(AUTO_CLASSES)}.",
    ),
    click.option(
        "--dtype", type=click.Choice(DTYPES), default="float32", help="Load hf:ID in this dtype."
    ),
    options.dim("The range of a size of hf:ID, such as input_ids:1=2..128.", ranges=True),
    options.import_option,
)
