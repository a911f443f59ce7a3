"""Search spaces and the arithmetic of ASHA. Nothing here reads or writes storage."""
