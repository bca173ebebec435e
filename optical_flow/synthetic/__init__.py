"""Generated video with exact flow: streams to test on, and clips to pretrain on."""
