"""Operations that refold keys: rebuild, retry and replay. Also the checks of the journal's own records."""
