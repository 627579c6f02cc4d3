import torch
from captum.attr import LayerGradCam
from PIL import Image

from examples import activation_patching, grad_cam
from tests import models


def test_grad_cam_equals_captums(convnet_file, tmp_path):
    pixels = torch.randint(0, 256, (8, 8, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(tmp_path / "photo.png")
    cam = grad_cam.main(convnet_file, "blocks.1", tmp_path / "photo.png", tmp_path / "cam.png")
    model, _ = models.convnet()
    x = (
        torch.tensor((pixels.numpy() / 255 - grad_cam.MEAN) / grad_cam.STD)
        .permute(2, 0, 1)[None]
        .float()
    )
    expected = LayerGradCam(model, model.blocks[1]).attribute(
        x, int(model(x).argmax()), relu_attributions=True
    )
    torch.testing.assert_close(cam, expected[0, 0])
    assert cam.max() > 0 and Image.open(tmp_path / "cam.png").size == (8, 8)


def test_patching_recovers_nothing_before_the_change_and_all_at_the_end(language_file, tmp_path):
    effect = activation_patching.main(
        language_file, "layers.*", tmp_path / "map.png", "1,2,3,4", "1,9,3,4"
    )
    assert effect[:, 0].tolist() == [0, 0, 0] and effect[-1].tolist() == [0, 0, 0, 1]
    assert Image.open(tmp_path / "map.png").size == (4 * 24, 3 * 24)
