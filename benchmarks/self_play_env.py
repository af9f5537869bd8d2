"""OpenSpiel's tic-tac-toe as a plain env. It is apart so that the host does not import torch."""

import pyspiel


class TicTacToe:
    def reset(self, seed=None):
        self._state = pyspiel.load_game("tic_tac_toe").new_initial_state()
        return self._observation()

    def step(self, action: int):
        self._state.apply_action(action)
        return self._observation(), self._state.rewards(), self._state.is_terminal()

    def _observation(self):
        state = self._state
        board = str(state).replace("\n", "")
        return {"player": state.current_player(), "board": board, "legal": state.legal_actions()}
