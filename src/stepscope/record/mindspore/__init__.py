"""The overflow check for MindSpore jobs. Only this package imports mindspore."""
