import cv2


def write_deep(path, pixels):
    """Grey, RGB or RGBA, at the array's own depth."""
    assert cv2.imwrite(str(path), pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
    return path
