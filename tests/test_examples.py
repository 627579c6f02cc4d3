from PIL import Image

from examples import activation_patching


def test_patching_recovers_nothing_before_the_change_and_all_at_the_end(language_file, tmp_path):
    effect = activation_patching.main(
        language_file, "layers.*", tmp_path / "map.png", "1,2,3,4", "1,9,3,4"
    )
    assert effect[:, 0].tolist() == [0, 0, 0] and effect[-1].tolist() == [0, 0, 0, 1]
    assert Image.open(tmp_path / "map.png").size == (4 * 24, 3 * 24)
