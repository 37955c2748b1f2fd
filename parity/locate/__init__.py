"""From a wrong output to its origin, layer, module and node; and where quantization loses most."""
