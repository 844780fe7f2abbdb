import numpy as np
from reference.stored import F

from cydnn.reference import transform as reference


def test_padding_and_cropping_are_pytorchs(pytorch, rng):
    x = rng.standard_normal((2, 3, 4, 5))
    expected = pytorch(lambda x: F.pad(x, (2, -1, -1, 3, 0, 1, 1, 0)), x)
    np.testing.assert_array_equal(reference.pad(x, (1, 0, -1, 2), (0, 1, 3, -1)), expected)


def test_folding_is_pixel_unshuffle_with_the_channels_innermost(pytorch, rng):
    x = rng.standard_normal((2, 3, 4, 6))
    theirs = pytorch(
        lambda x: F.pixel_unshuffle(x, 2).unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2), x
    )
    np.testing.assert_array_equal(reference.fold(x, (2, 2)), theirs)


def test_unfolding_gives_back_the_tensor_and_the_zeros_that_filled_its_blocks(rng):
    x = rng.standard_normal((2, 3, 5, 7))
    restored = reference.unfold(reference.fold(x, (2, 3)), (2, 3))
    np.testing.assert_array_equal(restored, np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 2)]))


def test_channels_are_padded_on_the_folded_side(rng):
    x = rng.standard_normal((2, 3, 4, 4))
    y = reference.transform(x, [0] * 4, (0, 1, 0, 0), (2, 2))
    np.testing.assert_array_equal(
        y, np.pad(reference.fold(x, (2, 2)), [(0, 0), (0, 4), (0, 0), (0, 0)])
    )
    np.testing.assert_array_equal(reference.transform(y, [0] * 4, (0, -1, 0, 0), (2, 2), True), x)


def test_a_vector_holds_neighbouring_channels_of_one_pixel(rng):
    x = rng.standard_normal((2, 8, 3, 5))
    vectors = reference.to_vectors(x, 4)
    np.testing.assert_array_equal(vectors[1, 1, 2, 3], x[1, 4:, 2, 3])
    np.testing.assert_array_equal(reference.from_vectors(vectors), x)


def test_im2col_is_pytorchs_unfold(pytorch, rng):
    x, geometry = (
        rng.standard_normal((2, 3, 6, 7)),
        {"padding": (1, 2), "stride": (2, 1), "dilation": 2},
    )
    expected = pytorch(lambda x: F.unfold(x, (2, 3), **geometry).transpose(0, 1).flatten(1), x)
    np.testing.assert_array_equal(reference.im2col(x, (2, 3), **geometry), expected)
