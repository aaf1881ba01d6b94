export function mount() {
  return async () => {};
}
