"""Operations that the threads of a block share."""
