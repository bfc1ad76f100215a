"""What a checkpoint's names, shapes and config tell about its weights, whatever the options."""
