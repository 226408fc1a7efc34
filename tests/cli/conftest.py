from PIL import ImageEnhance


def recaptured(image):
    return ImageEnhance.Color(image).enhance(0.1)
