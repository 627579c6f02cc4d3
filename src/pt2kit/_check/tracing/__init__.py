"""An export that notes each fault and carries on."""
